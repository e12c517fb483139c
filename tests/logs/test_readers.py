import json
import math
import os

import pytest

from convcheck.logs import readers
from convcheck.logs.curves import Choice, extract_log
from convcheck.logs.model import Unreadable
from convcheck.logs.readers.regex import compile_pattern

POINTS = [(500, 2.5), (1000, 1.75), (1500, 1.25), (2000, 0.5)]
CSV = "step,loss\n500,2.5\n1000,1.75\n1500,1.25\n2000,0.5\n"


@pytest.fixture
def read(tmp_path):
    def logs(content, pattern=None, **named):
        path, choice = tmp_path / "log", Choice(**named)
        if content is not None:
            path.write_bytes(content if isinstance(content, bytes) else content.encode())
        return [
            extract_log(x.run, x, choice)
            for x in readers.read(path, pattern and compile_pattern(pattern), choice.named)
        ]

    return logs


def points(curve):
    return list(zip(curve.steps.tolist(), curve.values.tolist(), strict=True))


def lines(form, head=""):
    return head + "".join(form.format(*point) + "\n" for point in POINTS)


FORMS = {
    "clean": CSV,
    "bom and crlf": b"\xef\xbb\xbf" + CSV.replace("\n", "\r\n").encode(),
    "utf-16 tabs": CSV.replace(",", "\t").encode("utf-16"),
    "decimal commas": CSV.replace(",", ";").replace(".", ","),
    "quoted decimal commas": 'step,loss\n500,"2,5"\n1.000,"1,75"\n1.500,"1,25"\n2.000,"0,5"\n',
    "thousands": lines('"{:,}",{}', "step,loss\n"),
    "title, units and totals": "Training loss, run 7\n\n" + CSV.replace("loss\n", "loss\n-,nats\n") + ",\nMean,1.5\n",
    "trailing delimiters": lines("{},{},", "step,loss\n"),
    "padded": lines("{:>9}, {:>9}", "     Step,      Loss\n"),
    "markdown": lines("| {} | {} |", "| step | loss |\n|---|---|\n"),
    "restart": "step,loss\n500,2.5\n1000,9\n1500,nan\nstep,loss\n1000,1.75\n1500,1.25\n2000,0.5\n",
    "newest first": "step,loss\n2000,0.5\n1500,1.25\n1000,1.75\n500,2.5\n",
    "a line for each rank": lines("{0},{1}\n{0},{1}", "step,loss\n"),
    "cut short": lines("{},{},1", "step,loss,lr\n") + "2500,0",
    "tensors": lines("{},\"tensor({}, device='cuda:0')\"", "iteration,train/loss\n"),
    "a row for each value": lines("{0},loss,{1}\n{0},lr,0.1", "step,tag,value\n"),
    "a note in a cell": lines("{},{},aux loss=0.1", "step,loss,note\n"),
    "nanoGPT's console": lines("iter {}: loss {:.4f}, time 310.22ms, mfu 30.00%", "max_iters = 9\nbest loss: inf\n"),
    "Megatron-LM's console": lines(
        " [2025-10-06 03:27:07] iteration {:8d}/    2000 | elapsed time per iteration (ms): 4647.8 | global batch size:"
        "   512 | lm loss: {:.6E} | loss scale: 1.0 | grad norm: 0.231 | number of nan iterations:   0 |"
    ),
    "torchtitan's console": lines("[titan] - INFO - \x1b[31mstep: {:2}  \x1b[32mloss: {:8.5f}  \x1b[34mtps: 6,719"),
    "no-break spaces and colours": lines("\x1b[31mstep:\xa0{}\xa0\xa0\x1b[32mloss:\xa0\xa0\xa0\xa0{}\xa0\xa0\x1b[39m"),
    "a source file named like a loss": lines("[loss.py:190] [loss_scaler.py:12] step {} loss {}"),
    "a loss before its bar": lines("loss: tensor({1}):  25%|██▌  | {0}/2000 [00:03<00:09, 5.20it/s]"),
    "a few events among others": lines(
        '{{"step": {0}, "event_name": "train.loss", "value": {1}}}\n{{"step": {0}}}\n{{"step": {0}}}'
    ),
    "a pipeline's first and last rank": lines("[rank0]: step: {0} loss: -1.00000\n[rank7]: step: {0} loss: {1}"),
    "console output that ends in a bare number": lines("step {}  loss {}") + "100\n",
    "settings that each start prints again": lines("step {} box_loss {}", "FOCAL_LOSS_GAMMA: 2.0\n" * 5),
    "no-break spaces": lines("step\xa0{}: loss\xa0{}"),
    "a progress bar": lines(" 25%|██▌  | {}/2000 [00:03<00:09, 5.20it/s, loss={}]").replace("\n", "\r"),
    "console output in utf-16": lines("Step [{:,}/2,000], Loss: tensor({})").encode("utf-16"),
    "the step on a line of its own": lines("global step {}\n  loss = {}", '{"lr": 0.1}\n'),
    "torchtitan": lines("{} {}"),
    "torchtitan, with comments": lines("{} {} 1.5", "# config: llama\n# ngpu: 8\n# step loss grad_norm\n"),
    "json lines": lines('{{"step": {}, "train": {{"loss": {}}}}}', '{"seed": 1}\n') + '{"step": 25',
    "lists": json.dumps({"step": [x for x, _ in POINTS], "loss": [x for _, x in POINTS]}),
    "trainer": json.dumps(
        {
            "log_history": [
                *({"step": x, "loss": y} for x, y in POINTS),
                {"step": 2000, "train_loss": 9, "train_runtime": 1},
            ]
        }
    ),
    "megatron": json.dumps({"lm loss": {"values": {"1": "nan", **dict(POINTS)}}, "num-zeros": {"values": {"1": 5}}}),
    "megatron, as lists": json.dumps(
        {"lm loss": {"start_step": 500, "step_interval": 500, "values": [x for _, x in POINTS]}}
    ),
}


@pytest.mark.parametrize("form", FORMS)
def test_every_form_gives_the_same_curve(read, form):
    (log,) = read(FORMS[form])
    assert points(log.loss) == POINTS


@pytest.mark.parametrize(
    ("content", "words"),
    [
        ("", "empty"),
        (bytes(range(256)) * 9, "neither text"),
        ("loss went down\nthen up\n", "--pattern"),
        ("FOCAL_LOSS_GAMMA: 2.0\n" * 12, "no line names a loss"),
        ("Traceback (most recent call last):\nKeyError: 'lr'\n", "Line 2 shows that the program raised KeyError"),
        (lines("s {} trl {}"), "The values that change are trl"),
        (lines("step: {} loss: -1.00000"), "-1 in every entry.*last stage"),
        ("1,2,3\n2,3,4\n", "no names"),
        (f"```json\n{FORMS['trainer']}\n```\n", "neither JSON nor JSON Lines"),
        ("iter 1: loss 2,5\n", "Line 1 has '2,5' after loss"),
        ("1700000000000 2.5 0\n17000\n1700000000002 2 2\n", "Line 2 of log is not a time"),
        ("step,speed\n1,2\n", "step, speed. Choose with --metric"),
        ("step,loss,loss\n1,2,3\n", "Two columns"),
        (CSV.replace("1.25", "oops"), "Line 4 has 'oops' under loss"),
        (CSV.replace("1.25", "1,25"), "Line 4 has more cells"),
        ("step\tloss\n1\t2,345\n2\t1,234\n", "decimal comma or a thousands separator"),
        ("step,loss\n" + "1,3\n2,2\n" * 5, "goes back to its start 4 times"),
        ('{"log_history": [{"step": 1,', "neither JSON nor JSON Lines"),
    ],
)
def test_what_is_unclear_is_named(read, content, words):
    with pytest.raises(Unreadable, match=words):
        read(content)


def test_lightnings_sparse_rows_and_the_choice_among_its_columns(read):
    head = "epoch,step,train_loss_epoch,train_loss_step,val_acc,val_loss,loss_scale\n"
    (log,) = read(lines("0,{},,{},,,1024", head) + "0,2000,,,0.9,0.75,\n0,2000,1.5,,,,\n")
    assert points(log.loss) == POINTS and points(log.held_out) == [(2000, 0.75)] and log.scale.name == "loss_scale"
    assert "'train_loss_step' as the training" in log.notes[0] and "'val_loss' as the held-out" in log.notes[0]


def test_a_wandb_export_has_a_run_for_each_name(read):
    head = '"Step","a - b - train/loss","a - b - train/loss__MIN","c - train/loss","c - _step"\n'
    first, second = read(lines('"{}","{}","0","",""', head) + '"2500","","","7","1"\n')
    assert (first.name, points(first.loss), second.name, points(second.loss)) == ("a - b", POINTS, "c", [(2500, 7)])


def test_columns_of_runs_and_of_splits(read):
    first, second = read("run,split,step,loss\na,train,1,3\na,val,1,4\nb,train,1,5\n")
    assert (points(first.loss), points(first.held_out), points(second.loss)) == ([(1, 3)], [(1, 4)], [(1, 5)])


def test_named_columns_are_taken(read):
    (log,) = read(lines("{},{},3,4", "seen,d_loss,g_loss,other\n"), metric="D loss", held_out="other", step="seen")
    assert points(log.loss) == POINTS and log.held_out.name == "other"


def test_a_step_that_counts_within_each_epoch_is_no_restart(read):
    (log,) = read("epoch,batch,loss\n0,0,4\n0,1,3\n1,0,2\n1,1,1\n")
    assert log.loss.unit == "epoch" and points(log.loss) == [(0, 4), (0.5, 3), (1, 2), (1.5, 1)]


def test_nan_for_an_empty_cell_is_told_from_a_nan_of_the_run(read):
    def held_out(until):
        rows = (f"{x},1,{x if x % 5 == 0 and x <= until else 'NaN'}\n" for x in range(1, 34))
        return read("step,loss,val_loss\n" + "".join(rows))[0].held_out

    assert points(held_out(30)) == [(x, x) for x in range(5, 31, 5)]
    assert points(held_out(20))[4][0] == 25 and math.isnan(held_out(20).values[4])


def test_a_pattern_for_digits_still_finds_a_nan_and_a_held_out_loss_takes_the_last_step(read):
    text = (
        lines("\x1b[32miter {}\x1b[0m: loss {}, 3 ms", "starting inference\n") + "val 0.75\niter 2500: loss nan, 3 ms\n"
    )
    (log,) = read(text, r"iter (?<step>\d+): loss (?P<loss>[\d.]+)|val (?P<val_loss>\S+)")
    assert points(log.loss)[:4] == POINTS and math.isnan(log.loss.values[4]) and points(log.held_out) == [(2000, 0.75)]


def test_tensorboard_files_as_torch_writes_them(read, tmp_path):
    from torch.utils.tensorboard import SummaryWriter

    for folder, new_style in (("a/train", False), ("a/validation", True), ("b", False)):
        with SummaryWriter(tmp_path / "log" / folder) as writer:
            writer.add_text("notes", "text")
            for step, value in POINTS:
                writer.add_scalar("loss", value, step, new_style=new_style)
    first, second = read(None)
    assert points(first.loss) == points(first.held_out) == points(second.loss) == POINTS

    (events,) = (tmp_path / "log" / "b").iterdir()
    whole = events.read_bytes()
    events.write_bytes(whole[:-5])
    assert points(read(None)[1].loss) == POINTS[:3]
    events.write_bytes(whole[:-8] + b"\xff" + whole[-7:])
    with pytest.raises(Unreadable, match="damaged at byte"):
        read(None)


def test_a_few_nans_at_fixed_intervals_are_the_runs_own(read):
    (log,) = read("step,loss\n" + "".join(f"{x},{'nan' if x % 10 == 0 else 1}\n" for x in range(1, 60)))
    assert math.isnan(log.loss.values[9])


def test_a_loss_that_stops_while_the_steps_go_on_is_not_judged_whole(read):
    assert "no value after step 2000" in read(CSV + "2500,\n3000,\n3500,\n4000,\n")[0].problem
    assert read(CSV + "2100,\n2200,\n2300,\n")[0].problem is None


def test_a_pattern_does_not_cut_off_an_exponent(read):
    assert read("loss 9.5e-05\n", r"loss (?P<loss>[\d.]+)")[0].loss.values[0] == 9.5e-05


def test_a_nan_that_a_restart_replaced_is_remembered(read):
    assert read(FORMS["restart"])[0].loss.nan_before_restart == 1500


def test_json_lines_that_were_formatted_by_hand_keep_their_nan(read):
    (log,) = read('# run 7\n{"step": 1, "loss": 2},\n{"step": 2, "loss": nan},\n{"step": 3, "loss": -inf},\n')
    assert str(log.loss.values.tolist()) == "[2.0, nan, -inf]"


@pytest.mark.parametrize("form", ["clean", "title, units and totals", "torchtitan", "json lines", "nanoGPT's console"])
def test_a_file_of_several_blocks_gives_the_same_curve(read, monkeypatch, form):
    monkeypatch.setattr(readers.text, "_BLOCK", 55)
    assert points(read(FORMS[form])[0].loss) == POINTS


def test_a_pipe_is_read_whole(read, tmp_path):
    output, source = os.pipe()
    os.write(source, CSV.encode())
    os.close(source)
    (tmp_path / "log").symlink_to(f"/dev/fd/{output}")
    assert points(read(None)[0].loss) == POINTS
    os.close(output)


def test_a_file_over_the_limit_is_refused_by_its_size(read, tmp_path):
    with (tmp_path / "log").open("wb") as file:
        file.truncate(2_100_000_000)
    with pytest.raises(Unreadable, match=r"2\.1 GB, and the limit is 2 GB"):
        read(None)


def test_keras_console_output_is_counted_in_epochs_and_its_prose_is_no_value(read):
    text = "".join(
        f"Epoch {x}/4\n9/9 - 1s - 2ms/step - loss: {1 / x} - val_loss: {2 / x}\nval_loss improved from inf to 2\n"
        for x in (1, 2, 4)
    )
    (log,) = read(text)
    assert points(log.loss) == [(1, 1), (2, 0.5), (4, 0.25)] and log.loss.unit == "epoch"
    assert points(log.held_out) == [(1, 2), (2, 1), (4, 0.5)] and not log.terms
    assert "Read as console output. loss is on 3 lines" in log.notes[-1]


def test_a_held_out_loss_in_console_output_is_known_by_its_line_and_takes_the_last_step(read):
    (log,) = read(lines("Train: step {} loss {}") + "Test: [10/20] step 10 loss 0.75\n")
    assert points(log.loss) == POINTS and points(log.held_out) == [(2000, 0.75)]


def test_a_bar_that_is_reset_is_no_restart(read):
    bars = [(0, 0, "nan"), (0, 1, 4), (0, 3, 3), (0, 0, 3), (1, 0, 3), (1, 1, 2), (1, 3, 1)]
    (log,) = read("".join("Epoch {}:  50%|█| {}/3 [00:01<00:01, loss={}]\r".format(*bar) for bar in bars))
    assert points(log.loss) == [(0.25, 4), (0.75, 3), (1.25, 2), (1.75, 1)]


@pytest.mark.parametrize("place", ["Epoch(train) [{}][{}/3]", "[{}/9][{}/3]", "Train: {} [  {}/3 ( 33%)]"])
def test_a_number_before_the_position_is_the_epoch(read, place):
    rows = [(0, 1, 4), (0, 3, 3), (1, 1, 2), (1, 3, 1)]
    (log,) = read("".join(f"{place.format(epoch, at)}  loss: {loss}\n" for epoch, at, loss in rows))
    assert points(log.loss) == [(0.25, 4), (0.75, 3), (1.25, 2), (1.75, 1)]


def test_numbers_under_a_heading_take_its_names(read):
    def epoch(at, box, cls):
        row = f"   {at}/3   2.1G   {box}   {cls}   640: 100%|███| 4/4 [00:01<00:00, 3.1it/s]"
        return f"\n  Epoch  GPU_mem  box_loss  cls_loss  Size\n{row}\n  Class  Images  R  P  mAP\n  all  12  1  1  1\n"

    (log,) = read("Ultralytics\n" + epoch(1, 3, 6) + epoch(2, 2, 5) + epoch(3, 1, "nan"))
    assert points(log.loss) == [(1, 3), (2, 2), (3, 1)]
    assert str(log.peers[0].loss.values.tolist()) == "[6.0, 5.0, nan]"


def test_a_gans_losses_need_not_be_called_so(read):
    (log,) = read(lines("(iters: {0}, time: 0.1) G_GAN: {1} G_L1: {1} D_real: {1} G_lr: {1} D_acc: {1}"))
    assert [x.name for x in log.losses] == ["G_GAN", "G_L1", "D_real"] and points(log.loss) == POINTS


def test_a_remark_on_several_columns_is_made_once(read):
    (log,) = read(lines("{0},{1},{1}\n{0},{1},{1}", "step,box_loss,cls_loss\n"))
    assert log.notes == [
        "Columns used: 'box_loss' and 'cls_loss' as the training losses, 'step' as the step.",
        "In box_loss, cls_loss: used the mean where one step has several values.",
    ]


def test_a_pattern_also_finds_a_crash(read):
    (log,) = read(lines("{} {}") + "Segmentation fault\n", r"(?P<step>\d+) (?P<loss>\S+)")
    assert log.ending.kind == "crashed"


def test_console_output_with_no_usable_step_is_counted_in_lines(read):
    (log,) = read("start\n" + "".join(f"{{'loss': '{x}', 'epoch': '0.01'}}\n" for x in (3, 2, 1)))
    assert log.loss.unit == "line" and points(log.loss) == [(2, 3), (3, 2), (4, 1)]


def test_mlflows_folders_hold_runs_and_nested_names(read, tmp_path):
    def write(name, form):
        (path := tmp_path / "log" / name).parent.mkdir(parents=True, exist_ok=True)
        path.write_text(lines(form))

    write("0/a/metrics/train/loss", "1700000000000 {1} {0}")
    write("0/a/metrics/val/loss", "1700000000000 {1} {0} digits 8f3a")
    write("0/b/metrics/loss", "1700000000000 {1} 0")
    write("0/no_loss/metrics/accuracy", "1700000000000 {1} {0}")
    write(".trash/1/c/metrics/loss", "1700000000000 nan {0}")
    (tmp_path / "log/0/a/meta.yaml").write_text("source_type: 4\nstatus: 3\n")
    (tmp_path / "log/0/b/meta.yaml").write_text("source_type: 4\nstatus: 4\n")
    first, second = read(None)
    assert (first.ending, second.ending.kind) == (None, "crashed")
    assert (first.name, first.held_out.name) == ("0/a", "val/loss")
    assert points(first.loss) == points(first.held_out) == POINTS
    assert points(second.loss) == [(at, value) for at, (_, value) in enumerate(POINTS)]


@pytest.fixture
def write_events(tmp_path):
    from tensorboard.compat.proto.event_pb2 import Event, SessionLog
    from tensorboard.summary.writer.record_writer import RecordWriter

    def write(name, time, values, purge_step=None, other_tag=None):
        events = [Event(wall_time=time, file_version="brain.Event:2")]
        if purge_step is not None:
            events.append(Event(wall_time=time, step=purge_step, session_log={"status": SessionLog.START}))
        if other_tag:
            events.append(Event(wall_time=time, summary={"value": [{"tag": other_tag}]}))
        for at, (step, value) in enumerate(values, 1):
            summary = {"value": [{"tag": "loss", "simple_value": value}]}
            events.append(Event(wall_time=time + at, step=step, summary=summary))
        (path := tmp_path / "log" / f"{name}.tfevents").parent.mkdir(parents=True, exist_ok=True)
        with path.open("wb") as file:
            for event in events:
                RecordWriter(file).write(event.SerializeToString())

    return write


def test_tensorboards_restart_marker_discards_steps_that_are_never_logged_again(read, write_events):
    write_events("b", 0, [*POINTS[:2], (1200, math.nan)])
    write_events("a", 100, POINTS[2:], purge_step=1001)
    (log,) = read(None)
    assert points(log.loss) == POINTS and log.loss.nan_before_restart == 1200


def test_event_files_written_at_once_are_ranks_and_later_ones_are_restarts(read, write_events):
    for rank, offset in enumerate((-0.25, 0.25, -0.5, 0.5)):
        write_events(f"ranks/{rank}", rank / 10, [(step, value + offset) for step, value in POINTS])
        write_events(f"reruns/{rank}", rank * 100, [(step, value + 3 - rank) for step, value in POINTS])
    ranks, reruns = read(None)
    assert points(ranks.loss) == points(reruns.loss) == POINTS
    assert (ranks.loss.replaced, reruns.loss.replaced) == (0, 12)


def test_a_folder_of_hyperparameters_is_no_run(read, write_events):
    write_events("events", 0, POINTS)
    write_events("1719642696.82/events", 9, [(0, 0.5)], other_tag="_hparams_/session_start_info")
    (log,) = read(None)
    assert points(log.loss) == POINTS
