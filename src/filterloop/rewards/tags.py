"""The blocks and boxes of a completion. Plain searches keep every function here linear in its length."""


def last_answer_block(text: str) -> str | None:
    """What the last closed answer block holds."""
    before, closed, _ = text.rpartition("</answer>")
    _, opened, inside = before.rpartition("<answer>")
    return inside if closed and opened else None


def answer_text(text: str) -> str:
    """The part of a completion in which a reader would look for its answer. Reasoning is not an answer."""
    _, _, text = text.rpartition("</think>")
    if (block := last_answer_block(text)) is not None:
        return block
    _, opened, unclosed = text.rpartition("<answer>")
    return unclosed if opened else text.partition("<think>")[0]


def last_box(text: str) -> str | None:
    _, opened, rest = text.rpartition("\\boxed{")
    depth = 1
    for position, character in enumerate(rest if opened else ""):
        depth += (character == "{") - (character == "}")
        if depth == 0:
            return rest[:position]
    return None


def is_think_then_box(text: str) -> bool:
    return text.startswith("<think>") and "}" in text.partition("</think>")[2].partition("\\boxed{")[2]


def is_think_then_answer(text: str) -> bool:
    text = text.strip()
    if not (text.startswith("<think>") and text.endswith("</answer>")):
        return False
    return any(rest.lstrip().startswith("<answer>") for rest in text.split("</think>")[1:])
