"""Write a task file with class descriptions from a language model."""

from collections.abc import Sequence

from dyko.core.files import StrPath, validate_output_file
from dyko.knowledge.chat_client import ChatClient
from dyko.knowledge.descriptions import describe_classes
from dyko.knowledge.tasks import Task, save_task


def describe(
    classes: Sequence[str],
    output: StrPath,
    *,
    endpoint: str,
    model: str,
    organ: str | None = None,
    max_tokens: int | None = None,
    overwrite: bool = False,
) -> Task:
    """Request class descriptions and keywords from a language model, and write them as a task file.

    Args:
        classes: At least two class names, as the label table spells them.
        output: The TOML file to write.
        endpoint: The base URL of an OpenAI-compatible server. Its key, if it needs one, is read from the
            environment variable DYKO_API_KEY.
        model: The language model, as the server names it.
        organ: The organ that the tissue is from. Only it and `classes` are sent.
        max_tokens: The limit on the length of each reply. The default is the server's.
        overwrite: Whether to replace an existing file.

    Returns:
        The task that was written.
    """
    # Users edit task files, so even a generated one is replaced only with `overwrite`.
    output_path = validate_output_file(output, is_replaceable=lambda _: False, overwrite=overwrite)
    task = describe_classes(classes, organ, ChatClient(endpoint, model, max_tokens).send_prompt)
    save_task(
        output_path, task, f"Model-written, by {model!r}. Read and correct it before you train with it."
    )
    return task
