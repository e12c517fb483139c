from pathlib import Path

from convcheck.judge.early_stop import REST_OF_RUN
from convcheck.trace.reader import read_run


def test_a_case_is_stopped_once_its_cause_is_decided(lab):
    result = lab.mlp("fp16 autocast_off at=5 do=time.sleep(300)", timeout=200)
    assert (result.cause, [x.check for x in result.not_checked]) == ("precision-not-applied", [REST_OF_RUN])
    assert len(read_run(Path(result.folder))[0].steps) <= 4
    assert lab.mlp("fp16 autocast_off").findings == result.findings
