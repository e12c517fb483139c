"""Runs do not disturb each other through files."""


def causes(result):
    return [(finding.cause, finding.severity) for finding in result.findings]


def test_what_a_run_writes_in_its_folder_no_other_run_finds(lab):
    save_or_crash = """at=1 "do=assert not os.path.exists('last.pt'); torch.save({}, 'last.pt')" """
    for again in ("", "fp16"):
        result = lab.mlp(save_or_crash + again)
        assert (result.outcome, causes(result)) == ("passed", [])
        assert any("last.pt" in note and "discarded" in note for note in result.notes)
    assert not (lab.programs / "last.pt").exists()


def test_a_large_file_of_the_users_is_not_overwritten(lab):
    (lab.programs / "large.bin").write_bytes(b"x" * 2**20)
    assert lab.mlp("""at=1 "do=open('large.bin', 'w').write('y')" """).outcome == "passed"
    assert (lab.programs / "large.bin").stat().st_size == 2**20


def test_the_scratch_folder_starts_empty_and_raises_no_warning(lab):
    result = lab.mlp("""at=1 "do=assert not os.listdir('{scratch}'); torch.save(1, '{scratch}/last.pt')" """)
    assert (result.outcome, result.findings) == ("passed", [])


def test_a_write_elsewhere_is_a_warning(lab, tmp_path):
    result = lab.mlp(f"""at=1 "do=torch.save(1, '{tmp_path}/last.pt')" """)
    assert (result.outcome, result.findings[0].where) == ("passed", str(tmp_path / "last.pt"))


def test_resuming_from_a_shared_checkpoint_is_an_error(lab, tmp_path):
    path = f"'{tmp_path}/last.pt'"
    resume = f"""at=1 "do=os.path.exists({path}) and torch.load({path}); torch.save(1, {path})" """
    assert lab.mlp(resume).outcome == "passed"
    second = lab.mlp(resume + "fp16")
    assert second.outcome == "error"
    assert "It resumed from" in second.reason
