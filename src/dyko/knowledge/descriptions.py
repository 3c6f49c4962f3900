"""Request class descriptions and keywords from a language model."""

import json
import re
from collections.abc import Callable, Sequence
from contextlib import suppress
from typing import Any

from pydantic import ConfigDict, Field

from dyko.core.errors import InputError, format_truncated_list
from dyko.core.progress import logger
from dyko.core.records import Record
from dyko.knowledge.names import normalize_name
from dyko.knowledge.tasks import NonBlankText, Task, TaskClass

MAX_REPLY_ATTEMPTS = 3
MAX_DESCRIPTION_WORDS = 30  # about what CLIP's 77 tokens hold beside 16 learned ones
PROMPT_TEMPLATE = """\
Whole-slide images of H&E sections{organ} are to be sorted into these classes: {classes}.
For each class, write one sentence of at most {words} words. Begin with the class's full name, and then give \
the architecture, cells and stroma that tell it from the other classes under the microscope. \
Mention no immunostains, molecular tests or clinical features.
Also give 4 to 8 lower-case keywords, such as the organ and its adjective, that would pick phrases about \
this task out of a corpus of histopathology captions.
Reply with this JSON and nothing else, spelling the class names exactly as above:
{{"descriptions": {{"<class>": "<sentence>"}}, "keywords": ["<keyword>"]}}"""
# Small models ignore the requested JSON, but answer a single question.
SINGLE_CLASS_TEMPLATE = """\
Describe how {subject} looks under the microscope on H&E, in one sentence of at most {words} words."""
MAX_PROSE_WORDS = 60  # after a longer reply without JSON, a retry only takes minutes to fail again
MIN_DESCRIPTION_WORDS = 6  # a shorter sentence in plain text is a preamble or a refusal
PLACEHOLDERS = {"<sentence>", "<keyword>"}
# Up to the end of a line, or to a period that is not inside a number or an abbreviation such as "e.g.".
SENTENCE_PATTERN = re.compile(r"\w.*?(?:(?<!\.\w)\.(?=[\s\"”]|$)|$)", re.MULTILINE)
LEADING_CLAUSES_PATTERN = re.compile(r"(.*\w)(?:[,;]| (?:and|with|which|that)\b)")


class DescriptionReply(Record):
    """The JSON that `PROMPT_TEMPLATE` requests."""

    model_config = ConfigDict(extra="ignore")

    descriptions: dict[str, NonBlankText]
    keywords: tuple[NonBlankText, ...] = Field(min_length=1, max_length=50)


def describe_classes(classes: Sequence[str], organ: str | None, send_prompt: Callable[[str], str]) -> Task:
    """Request a task through `send_prompt`, sending only `classes` and `organ`. Retry invalid replies."""
    if len(classes) < 2 or len({normalize_name(name) for name in classes} - {""}) < len(classes):
        raise InputError("Name at least two classes, each once, as the label table spells them.")
    fields = {"organ": f" (organ: {organ})" if organ else "", "words": MAX_DESCRIPTION_WORDS}
    prompt = PROMPT_TEMPLATE.format(classes=json.dumps(list(classes), ensure_ascii=False), **fields)
    last_error, has_json = "", False
    for _ in range(MAX_REPLY_ATTEMPTS):
        reply = send_prompt(prompt + (last_error and f"\nAn earlier reply was refused. {last_error}"))
        answer = _remove_reasoning(reply)
        values = _find_json_object(answer)
        has_json |= values is not None
        try:
            return _parse_reply(values, classes)
        except InputError as error:
            last_error = str(error)
            logger.info("%s", last_error)
        if not has_json and len(answer.split()) > MAX_PROSE_WORDS:
            break
    if not has_json:
        logger.warning(
            "The model does not reply in JSON, so each class is requested as plain text. Such a model is "
            "usually too small to know pathology: check every description."
        )
        replies = {
            name: send_prompt(SINGLE_CLASS_TEMPLATE.format(subject=f"{organ or ''} {name}".strip(), **fields))
            for name in classes
        }
        try:
            descriptions = {name: _extract_description(reply, name) for name, reply in replies.items()}
            return _create_task(descriptions, [word.lower() for word in (organ, *classes) if word])
        except InputError as error:
            last_error += f" {error}"
    raise InputError(f"The model gave no valid reply. {last_error} Try another `model`.")


def _remove_reasoning(reply: str) -> str:
    """Return `reply` without its reasoning, which has no closing tag if the reply was truncated."""
    return reply.rpartition("</think>")[2].partition("<think>")[0]


def _find_json_object(text: str) -> dict[str, Any] | None:
    """Return the first JSON object in `text`. Models surround it with prose and code fences, or repeat it."""
    for match in re.finditer(r'\{\s*"', text):
        with suppress(ValueError, RecursionError):
            values: dict[str, Any] = json.JSONDecoder().raw_decode(text, match.start())[0]
            return values
    return None


def _parse_reply(values: dict[str, Any] | None, classes: Sequence[str]) -> Task:
    if values is None:
        raise InputError("The reply is not JSON.")
    reply = DescriptionReply.parse(values, "The reply")
    received = {normalize_name(name): " ".join(line.split()) for name, line in reply.descriptions.items()}
    if missing := [name for name in classes if normalize_name(name) not in received]:
        raise InputError(f"The reply does not describe {format_truncated_list(missing)}.")
    if PLACEHOLDERS.intersection([*received.values(), *reply.keywords]):
        raise InputError("The reply repeats a placeholder of the prompt.")
    return _create_task({name: received[normalize_name(name)] for name in classes}, reply.keywords)


def _extract_description(reply: str, class_name: str) -> str:
    """Return the first complete sentence of `reply`, without the clauses that exceed the word limit."""
    for sentence in SENTENCE_PATTERN.findall(_remove_reasoning(reply).replace("**", "")):
        words = sentence.split()
        description = " ".join(words[:MAX_DESCRIPTION_WORDS])
        if len(words) > MAX_DESCRIPTION_WORDS:
            match = LEADING_CLAUSES_PATTERN.match(description)
            description = f"{match[1]}." if match else ""
        is_complete = description.endswith(".") and len(description.split()) >= MIN_DESCRIPTION_WORDS
        if is_complete and description.isprintable():
            return description
    raise InputError(
        f"The plain reply has no sentence of at most {MAX_DESCRIPTION_WORDS} words for {class_name}."
    )


def _create_task(descriptions: dict[str, str], keywords: Sequence[str]) -> Task:
    if too_long := [name for name, line in descriptions.items() if len(line.split()) > MAX_DESCRIPTION_WORDS]:
        raise InputError(
            f"The reply has more than {MAX_DESCRIPTION_WORDS} words for {format_truncated_list(too_long)}."
        )
    if len(set(descriptions.values())) < len(descriptions):
        raise InputError("The reply describes two classes in the same words.")
    entries = {name: TaskClass(description=line) for name, line in descriptions.items()}
    return Task(keywords=tuple(dict.fromkeys(keywords)), classes=entries)
