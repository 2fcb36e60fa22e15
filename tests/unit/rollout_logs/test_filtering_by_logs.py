import json

import pytest
from click.testing import CliRunner

from common import write_jsonl
from filterloop.api.filtering import filter
from filterloop.cli.main import main
from filterloop.errors import BadInput
from table_files import write_rows

# For each kind of question, how many of 8 rollouts are right early in the run, and late.
RIGHT = {"easy": (8, 8), "hard": (0, 0), "mixed": (4, 3), "learned": (0, 4), "solved": (8, 8)}
KINDS = [*RIGHT, "unseen"]
ROWS = [{"id": f"{kind}-{n}", "question": f"Is {kind} {n} so?", "answer": "yes"} for kind in KINDS for n in range(4)]
STEPS = range(1, 400, 40)


def rollouts_of(step):
    return [(row, one < RIGHT[row["id"][:-2]][step > 200]) for row in ROWS[:-4] for one in range(8)]


def verl_row(question, step, score, **more):
    prompt = f"system\nYou are helpful.\nuser\n{question} Think.\nassistant\n"
    return {"input": prompt, "output": "yes", "gts": "yes", "score": score, "step": step, **more}


@pytest.fixture
def data(tmp_path):
    return write_jsonl(tmp_path / "data.jsonl", ROWS)


@pytest.fixture
def logs(tmp_path):
    (folder := tmp_path / "logs").mkdir()
    for step in STEPS:
        rows = [verl_row(row["question"], step, 1.0 if right else -1.0) for row, right in rollouts_of(step)]
        write_jsonl(folder / f"{step}.jsonl", rows)
    return folder


def kinds_in(file):
    return list(dict.fromkeys(json.loads(line)["id"][:-2] for line in file.read_text().splitlines()))


def command(*arguments, status=0):
    result = CliRunner().invoke(main, ["filter", *map(str, arguments)])
    assert result.exit_code == status, result.output
    return result.output


def test_verls_logs_keep_what_is_trainable_by_the_end_and_what_was_never_drawn(data, logs, tmp_path):
    done = json.loads(command(data, "--rollouts", logs / "*.jsonl", "--out", tmp_path / "kept.jsonl", "--json"))
    assert kinds_in(tmp_path / "kept.jsonl") == ["mixed", "learned", "unseen"]
    assert done["dropped"] == {"too_easy": 8, "too_hard": 4}
    report = done["logs"]
    assert report["statuses"] == {"too_easy": 8, "too_hard": 4, "trainable": 8, "unsure": 0, "never_drawn": 4}
    assert (report["matched"], report["group_size"], report["score_ranges"]) == (1600, 8, {"score": [-1, 1]})
    assert (report["equal_groups"], report["wasted_share"]) == pytest.approx((0.7, 0.7))


def test_later_steps_count_for_more(data, tmp_path):
    rows = [
        {"id": name, "step": step, "score": (step > 200) == rises}
        for name, rises in (("easy-0", False), ("hard-0", True))
        for step in [*STEPS] * 8
    ]
    done = filter(data, "band", tmp_path / "kept.jsonl", rollouts=write_jsonl(tmp_path / "log", rows), low=0.5)
    assert (done.dropped, '"hard-0"' in done.path.read_text()) == ({"too_hard": 1}, True)


def test_without_an_output_it_reports_all_that_it_could_not_use(data, logs):
    strangers = [verl_row("Who \x1b[2J?", 400, -1.0) | {"output": "long" * 1000}] * 8
    file = write_jsonl(logs / "400.jsonl", [*strangers, verl_row(ROWS[0]["question"], 400, None)])
    file.write_text(file.read_text() + '{"input": "sys')
    printed = command(data, "--rollouts", logs)
    for expected in ("Matched 1,601; 8 unmatched", r"Who \x1b[2J?", "1 rollouts have none", "row 10 of 400.jsonl"):
        assert expected in printed
    assert "They took 96% of the run's generation" in printed
    assert "--out FILE would keep 12 of 24 rows" in printed


def test_accuracy_is_the_score_while_the_reward_says_what_taught(data, tmp_path):
    rows = [verl_row(row["question"], 1, -1 - place / 100, acc=False) for row in ROWS for place in range(8)]
    report = filter(data, rollouts=write_jsonl(tmp_path / "1.jsonl", rows)).logs
    assert (report.score_ranges, report.statuses["too_hard"], report.equal_groups) == ({"acc": (0, 1)}, 24, 0)


@pytest.mark.parametrize("suffix", [".csv", ".parquet"])
def test_any_file_with_a_row_for_each_rollout_will_do(data, tmp_path, suffix):
    rows = [
        {"Task": row["id"], "it": step, "points": 1 + 4 * right} for step in STEPS for row, right in rollouts_of(step)
    ]
    write_rows(file := tmp_path / f"log{suffix}", rows)
    options = ["--rollout-column", "id=Task", "--rollout-column", "step=it", "--score-column", "points"]
    command(data, "--rollouts", file, *options, "--score-range", 1, 5, "--out", tmp_path / "kept.jsonl")
    assert kinds_in(tmp_path / "kept.jsonl") == ["mixed", "learned", "unseen"]


@pytest.mark.parametrize("column", ["prompt", "problem"])
def test_a_question_matches_without_the_options_that_we_would_add(logs, tmp_path, column):
    rows = [{column: row["question"], "choices": ["yes", "no"], "answer": "yes"} for row in ROWS]
    rows.append(rows[0] | {"choices": ["maybe", "no"], "answer": "no"})
    assert filter(write_jsonl(tmp_path / "choices.jsonl", rows), rollouts=logs).logs.matched == 1600


def test_repeated_rows_share_their_evidence_and_unusable_ones_stay(logs, tmp_path):
    rows = [{"question": row["question"], "answer": "yes"} for row in ROWS] * 2 + [{"question": ""}]
    done = filter(write_jsonl(tmp_path / "twice.jsonl", rows), rollouts=logs)
    assert (done.kept, done.logs.ambiguous, done.logs.statuses["never_drawn"]) == (25, 0, 9)
    assert "row 49 of twice.jsonl" in done.warnings[0]


@pytest.mark.parametrize(
    ("settings", "kinds", "kept"),
    [
        ({"max_samples": 8}, ["mixed", "learned"], 8),
        ({"max_samples": 9}, ["mixed", "learned", "unseen"], 9),
        ({"policy": "band", "low": 0.8}, ["easy", "solved", "unseen"], 12),
        ({"policy": "none", "max_samples": 1}, KINDS, 24),
    ],
)
def test_other_policies_and_a_limit_apply(data, logs, tmp_path, settings, kinds, kept):
    done = filter(data, out=tmp_path / "kept.jsonl", rollouts=logs, **settings)
    assert (kinds_in(done.path), done.kept, sum(done.dropped.values())) == (kinds, kept, 24 - kept)


@pytest.mark.parametrize(
    ("row", "options", "cause"),
    [
        (verl_row("Who?", 1, 0), {}, "None of the 1 rollouts belongs to one row.*Who"),
        ({"id": "easy-0", "points": 1}, {}, "row 1: it has no score and no reward, only id, points"),
        ({"text": "a", "score": 1}, {}, "no id and no prompt"),
        ({"id": "easy-0", "score": "good"}, {}, "its score is 'good', which is no number"),
        ({"id": "easy-0", "score": None}, {}, "No rollout has a number in score"),
        ({"id": "easy-0", "score": 1, "step": "1.200"}, {}, "its step is 1.2, but must be a whole number"),
        ({"id": "easy-0", "score": 1}, {"score_column": "scor"}, "Did you mean 'score'"),
        ({"id": "easy-0", "score": 3}, {"score_range": (0, 2)}, "outside --score-range"),
        ({"id": "easy-0", "score": 1}, {"rollout_columns": {"ids": "id"}}, "'ids' is not one"),
    ],
)
def test_logs_that_cannot_be_understood_are_refused(data, tmp_path, row, options, cause):
    with pytest.raises(BadInput, match=cause):
        filter(data, out=tmp_path / "kept.jsonl", rollouts=write_jsonl(tmp_path / "log.jsonl", [row]), **options)
    assert not (tmp_path / "kept.jsonl").exists()


def test_logs_are_neither_overwritten_nor_taken_for_data(data, logs):
    assert "would be lost" in command(data, "--rollouts", logs / "*.jsonl", "--out", logs / "1.jsonl", status=2)
    assert "in quotes" in command(data, "--rollouts", *logs.iterdir(), status=2)
    assert "--out" in command(data, status=2)


@pytest.mark.lengthy
@pytest.mark.parametrize("is_chat", [True, False])
def test_it_reads_what_trl_logs(data, tiny_model, tmp_path, is_chat):
    from datasets import Dataset
    from trl import GRPOConfig, GRPOTrainer

    from trl_gradients import trl_arguments

    def right(completions, id, log_extra, **columns):
        log_extra("solution", ["42"] * len(id))
        return [{"easy": 2.0, "hard": 0.0, "mixed": 2.0 * (place % 2)}[name[:-2]] for place, name in enumerate(id)]

    def format_reward(completions, **columns):
        return [1.0] * len(completions)

    def prompt(text):
        return [{"role": "system", "content": "Be brief."}, {"role": "user", "content": text}] if is_chat else text

    # Each batch is trained on twice, and so is logged twice.
    arguments = trl_arguments(tmp_path / "run", 2) | {"max_steps": 4, "per_device_train_batch_size": 48}
    arguments |= {"num_generations": 8, "max_completion_length": 2, "logging_steps": 1, "num_completions_to_print": 1}
    rows = Dataset.from_list([{"id": row["id"], "prompt": prompt(row["question"])} for row in ROWS[:12]])
    GRPOTrainer(str(tiny_model), [right, format_reward], GRPOConfig(log_completions=True, **arguments), rows).train()
    done = filter(data, out=tmp_path / "kept.jsonl", rollouts=tmp_path / "run/completions")
    assert (done.logs.rollouts, done.logs.matched, done.logs.score_ranges) == (96, 96, {"right": (0, 2)})
    assert (done.logs.equal_groups, done.logs.statuses["never_drawn"]) == (pytest.approx(2 / 3), 12)
    assert kinds_in(done.path) == ["mixed", "learned", "solved", "unseen"]
