import cuecheck

import helpers


def test_the_demo_catches_one_fix_backfiring_and_auto_fixing_both():
    done = helpers.command("demo")
    assert done.exit_code == 0
    comparison = cuecheck.load_comparison("cuecheck-demo")
    flagged = {
        name: cuecheck.load_audit(f"cuecheck-demo/audits/{name}").probes_with(["relies"])
        for name in comparison.rows
    }
    assert {"background", "region", "groups"} <= set(flagged["erm"])
    assert "groups.gap:co_object" in comparison.rows["background-swap"].having("amplified")
    assert (flagged["auto"], comparison.recommended) == ([], "auto")
    assert helpers.command("report", "cuecheck-demo", "--fail-on", "amplified").exit_code == 1
