import pytest


@pytest.mark.slow
def test_each_case_is_a_test_under_xdist(pytester, project):
    suite = project(
        {
            "good": "python mlp.py",
            "tf32": {"command": "python mlp.py", "precision": "tf32"},  # the second worker's, so it never imports torch
            "bad": "python mlp.py frozen",
        }
    )
    result = pytester.runpytest_subprocess(suite, "-n", "2", "--convcheck-device", "cpu")
    result.assert_outcomes(passed=1, failed=1, skipped=1)
    result.stdout.fnmatch_lines(["FAILED mlp::bad  missing-gradient at step 1", "*Reproduce:* --device cpu"])


def test_a_bad_suite_is_a_collection_error(pytester):
    pytester.makefile(".yaml", convcheck="stepz: 3")
    result = pytester.runpytest_subprocess()
    result.assert_outcomes(errors=1)
    result.stdout.fnmatch_lines(["*convcheck.yaml:1: unknown key `stepz`*"])


def test_the_plugin_imports_nothing_heavy_where_it_is_not_used(pytester):
    pytester.makefile(".yaml", other="steps: 3")
    pytester.makepyfile(
        "import sys\n"
        "def test_imports():\n"
        "    assert 'convcheck.pytest_plugin' in sys.modules\n"
        "    assert not {'torch', 'numpy', 'pydantic', 'convcheck.pytest_items'} & set(sys.modules)\n"
    )
    pytester.runpytest_subprocess().assert_outcomes(passed=1)
