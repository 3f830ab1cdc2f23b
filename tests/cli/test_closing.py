from autotune.app.batch import BatchMember
from autotune.app.cli import live
from tests.studies import ENDED, built, make_study, save


def test_a_batchs_summary_says_how_to_try_the_variants_that_a_limit_held_back(tmp_path, capsys):
    held_back = ENDED.model_copy(update={"limits_needed": {"optimize": 5}})
    done = save(make_study(built()), tmp_path / "small" / "study.db")
    slow = save(make_study(built(), stop_reason=held_back), tmp_path / "large" / "study.db")

    def start(batch):
        batch.members, batch.folder = [BatchMember(study.path, study) for study in (done, slow)], tmp_path

    live.search(start)

    summary = capsys.readouterr().out.partition("Summary:")[2]
    commands = [line.strip() for line in summary.splitlines() if "autotune resume" in line]
    assert commands == [f"autotune resume {slow.path} --limit optimize=5h"]
