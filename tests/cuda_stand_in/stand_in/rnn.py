"""cuDNN's RNNs, and CUDA's fused cells.

cuDNN's dropout has a state of its own, drawn anew whenever the device's generator has been set.
"""

import torch

from stand_in.card import card, drawing_from
from stand_in.kernels import gradients

MODES = ["rnn_relu", "rnn_tanh", "lstm", "gru"]
"""The index of each mode is cuDNN's number for it."""
_dropout_state = torch.Generator()


def by_cudnn(name, inputs, state, weights, biases, layers, dropout, train, bidirectional, batch_first):
    device, state = card(inputs.device), state if name == "lstm" else [state]
    if train and dropout and device.reseed_rnn:
        _dropout_state.manual_seed(int(torch.randint(2**31, (), generator=device.generator, device="cpu")))
        device.reseed_rnn = False
    # Autocast casts an RNN's inputs to fp16, even under bf16. It would call cuDNN to cast weights, so do that here.
    if torch.is_autocast_enabled("cuda"):
        weights = [x.half() for x in weights]
    settings = MODES.index(name), state[0].shape[-1], 0, layers, batch_first, dropout, train, bidirectional, [], None
    results = torch._cudnn_rnn(inputs, weights, 4 if biases else 2, None, *[*state, None][:2], *settings)
    return results[: 1 + len(state)]


def _run(settings, stride, seed, inputs, *rest):
    mode, _, _, layers, batch_first, dropout, train, bidirectional = settings[:8]
    state, weights = (rest[:2], rest[2:]) if MODES[mode] == "lstm" else (rest[0], rest[1:])
    with drawing_from(torch.Generator().manual_seed(int(seed))), torch.backends.mkldnn.flags(False, None, None, None):
        options = stride == 4, layers, dropout, train, bidirectional, batch_first
        return getattr(torch, MODES[mode])(inputs, state, weights, *options)


def _forward(inputs, weights, stride, buffer, hidden, cell, *settings):
    seed = torch.randint(2**31, (1,), generator=_dropout_state if settings[6] else torch.Generator(), device="cpu")
    wide = [x.float() for x in (inputs, hidden, cell, *weights) if x is not None]
    results = [*_run(settings, stride, seed, *wide), torch.zeros(0, device="cpu")][:3]
    return *(x.to(inputs.dtype) for x in results), seed, torch.cat([x.reshape(-1) for x in weights])


def _backward(inputs, weights, stride, buffer, hidden, cell, output, *args):
    own = [x for x in (inputs, hidden, cell) if x is not None]
    seeds, settings, reserve = args[: len(own)], args[3:-2], args[-2]
    found = gradients(lambda *x: _run(settings, stride, reserve, *x), [*own, *weights], seeds)
    return *[*found[: len(own)], None][:3], found[len(own) :]


def _gru(from_input, from_hidden, hidden):
    (*gates, new), (*hidden_gates, hidden_new) = from_input.chunk(3, 1), from_hidden.chunk(3, 1)
    reset, keep = ((x + y).sigmoid() for x, y in zip(gates, hidden_gates, strict=True))
    return [torch.lerp((new + reset * hidden_new).tanh(), hidden, keep)]


def _lstm(gates, cell):
    take, keep, new, show = gates.chunk(4, 1)
    cell = keep.sigmoid() * cell + take.sigmoid() * new.tanh()
    return [show.sigmoid() * cell.tanh(), cell]


def _biased(gates, bias):
    return gates.float() if bias is None else gates.float() + bias


def _gru_cell(from_input, from_hidden, hidden, input_bias=None, hidden_bias=None):
    parts = _biased(from_input, input_bias), _biased(from_hidden, hidden_bias), hidden.float()
    return _gru(*parts)[0].to(hidden.dtype), torch.cat(parts, 1).to(hidden.dtype)


def _gru_cell_backward(gradient, workspace, has_bias):
    found = gradients(_gru, workspace.split(3 * gradient.shape[1], 1), [gradient])
    return *found, *(x.sum(0) if has_bias else None for x in found[:2])


def _lstm_cell(from_input, from_hidden, cell, input_bias=None, hidden_bias=None):
    gates = _biased(from_input, input_bias) + _biased(from_hidden, hidden_bias)
    return tuple(x.to(cell.dtype) for x in (*_lstm(gates, cell.float()), gates))


def _lstm_cell_backward(of_hidden, of_cell, cell, new_cell, workspace, has_bias):
    found = gradients(_lstm, [workspace, cell], [of_hidden, of_cell])
    return *found, found[0].sum(0) if has_bias else None


KERNELS = {
    "_cudnn_rnn": _forward,
    "_cudnn_rnn_backward": _backward,
    "_thnn_fused_gru_cell": _gru_cell,
    "_thnn_fused_gru_cell_backward": _gru_cell_backward,
    "_thnn_fused_lstm_cell": _lstm_cell,
    "_thnn_fused_lstm_cell_backward_impl": _lstm_cell_backward,
}
