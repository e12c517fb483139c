"""cuDNN's LSTM. Its dropout has a state of its own, drawn anew whenever the device's generator has been set."""

import torch

from stand_in.card import card, drawing_from
from stand_in.kernels import gradients

_LSTM = 2
_dropout_state = torch.Generator()


def lstm(inputs, state, weights, biases, layers, dropout, train, bidirectional, batch_first):
    device = card(inputs.device)
    if train and dropout and device.reseed_rnn:
        _dropout_state.manual_seed(int(torch.randint(2**31, (), generator=device.generator, device="cpu")))
        device.reseed_rnn = False
    if torch.is_autocast_enabled("cuda"):
        dtype = torch.get_autocast_dtype("cuda")
        inputs, state, weights = inputs.to(dtype), [x.to(dtype) for x in state], [x.to(dtype) for x in weights]
    settings = _LSTM, state[0].shape[-1], 0, layers, batch_first, dropout, train, bidirectional, [], None
    with torch.autocast("cuda", enabled=False):  # its own cast asks cuDNN for the weights' layout
        return torch._cudnn_rnn(inputs, weights, 4 if biases else 2, None, *state, *settings)[:3]


def _run(inputs, hidden, cell, weights, stride, settings, seed):
    _, _, _, layers, batch_first, dropout, train, bidirectional = settings[:8]
    with drawing_from(torch.Generator().manual_seed(int(seed))), torch.backends.mkldnn.flags(False, None, None, None):
        options = stride == 4, layers, dropout, train, bidirectional, batch_first
        return torch.lstm(inputs, (hidden, cell), weights, *options)


def _forward(inputs, weights, stride, buffer, hidden, cell, *settings):
    seed = torch.randint(2**31, (1,), generator=_dropout_state if settings[6] else torch.Generator(), device="cpu")
    wide = [x.float() for x in (inputs, hidden, cell, *weights)]
    results = _run(*wide[:3], wide[3:], stride, settings, seed)
    return *(x.to(inputs.dtype) for x in results), seed, torch.cat([x.reshape(-1) for x in weights])


def _backward(inputs, weights, stride, buffer, hidden, cell, output, *args):
    seeds, settings, reserve = args[:3], args[3:-2], args[-2]
    found = gradients(
        lambda *x: _run(*x[:3], x[3:], stride, settings, reserve), [inputs, hidden, cell, *weights], seeds
    )
    return *found[:3], found[3:]


KERNELS = {"_cudnn_rnn": _forward, "_cudnn_rnn_backward": _backward}
