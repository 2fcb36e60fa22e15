"""Parts of prompts and completions, for `why` and the report."""

from filterloop.records.ledger import Example


def shortened(text: str, longest: int) -> str:
    """The end of a long text is kept too, since that is where an answer is."""
    return text if len(text) <= longest else f"{text[: longest // 2]} [...] {text[-longest // 2 :]}"


def example_label(example: Example) -> str:
    grade = f"not graded: {example.error}" if example.score is None else f"score {example.score:.2f}"
    return f"{example.made_for}, {grade}{', cut off' * (example.finish_reason == 'length')}"
