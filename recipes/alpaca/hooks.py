"""Row hook for data in Alpaca's schema: `instruction`, an optional `input`, and `output`. It needs `rlhf-run`."""


def to_messages(row: dict) -> dict:
    """The instruction and its input are the user's turn, so the model's own chat template frames them."""
    question = "\n\n".join(part for part in (row["instruction"], row.get("input")) if part)
    return {"messages": [{"role": "user", "content": question}, {"role": "assistant", "content": row["output"]}]}
