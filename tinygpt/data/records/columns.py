"""Assignment of a role to each column of a table, from its name, the table's profile and the options."""

from dataclasses import dataclass, replace
from itertools import chain, islice, product
from typing import NamedTuple

from tinygpt.data.conversations.messages import REASONING_KEYS
from tinygpt.data.records.nested import list_paths
from tinygpt.data.records.profile import TEXT_COLUMNS, ColumnProfile, TableProfile
from tinygpt.errors import TinyGPTError
from tinygpt.options import ReadOptions

# Conventional column names, in lower case and in order of precedence.
MESSAGE_COLUMNS = ("messages", "conversations")
PROMPT_COLUMNS = ("prompt", "instruction", "question", "query", "problem", "input", "inputs", "پرسش", "سوال", "سؤال")
CHOSEN_COLUMNS = ("chosen", "chosen_response", "preferred_output")
ANSWER_COLUMNS = (
    "expected",
    "completion",
    "response",
    "output",
    "answer",
    "solution",
    "outputs",
    "target",
    "targets",
    "پاسخ",
    "جواب",
)
REJECTED_COLUMNS = ("rejected", "rejected_response", "non_preferred_output")
CONTEXT_COLUMNS = ("context", "input")
SYSTEM_COLUMNS = ("system", "system_prompt")
TOOL_COLUMNS = ("tools", "functions")
FEEDBACK_COLUMNS = ("label", "kto_tag")  # binary feedback: a false value marks the answer as a negative example
LABEL_COLUMNS = ("label_text", "label", "labels")
# Columns that --out files add.
GENERATED_MARKER = "answer_is_generated"
SCORE_COLUMNS = (
    "correct",
    "log_probability",
    "expected_log_probability",
    "probability",
    "candidates",
    GENERATED_MARKER,
)
ID_COLUMNS = ("id", "idx", "index", "uuid", "unnamed 1", "unnamed: 0", "__index_level_0__")
COLUMN_PAIRS = (
    *product(("prompt",), CHOSEN_COLUMNS),
    ("prompt", "completion"),
    *product(("instruction",), (*CHOSEN_COLUMNS, "response", "output")),
    *product((*PROMPT_COLUMNS, *TEXT_COLUMNS), (*CHOSEN_COLUMNS, *ANSWER_COLUMNS)),
    ("source", "target"),
    ("src", "tgt"),
    *product(("user", "human"), ("assistant", "bot")),
    *product(("article", "document", "dialogue"), ("summary",)),
    *product((*PROMPT_COLUMNS, *TEXT_COLUMNS, "sentence"), LABEL_COLUMNS),
)
KNOWN_COLUMN_NAMES = frozenset(chain(MESSAGE_COLUMNS, *COLUMN_PAIRS))
MAX_LISTED_COLUMNS = 20


class RowLayout(NamedTuple):
    """The column name for each role in one conversation row."""

    messages: str | None
    prompt: str | None
    answer: str | None
    contexts: list[str]
    system: str | None
    history: str | None
    tools: str | None
    reasoning: str | None
    rejected: str | None
    feedback: list[str]


@dataclass(frozen=True)
class Columns:
    """The candidate column names for each role. They are resolved per row, since rows can have different keys."""

    texts: tuple[str, ...] = ()  # if there are any, the rows are plain text
    messages: tuple[str, ...] = MESSAGE_COLUMNS
    pairs: tuple[tuple[str, str], ...] = COLUMN_PAIRS
    answers: tuple[str, ...] = (
        *CHOSEN_COLUMNS,
        *ANSWER_COLUMNS,
        *LABEL_COLUMNS,
    )  # that may follow a column of messages
    contexts: tuple[str, ...] = CONTEXT_COLUMNS
    feedback: tuple[str, ...] = FEEDBACK_COLUMNS
    is_inferred: bool = True  # False if options name columns: system, history, tools and the like are then plain data
    generated_answer: str | None = None  # the column with a model's output, which is never a target

    def resolve_layout(self, keys: tuple[str, ...]) -> RowLayout:
        """Assign each of a row's `keys` to at most one role."""
        keys = tuple(key for key in keys if key != self.generated_answer)
        unassigned = {key.lower(): key for key in keys} | {key: key for key in keys}

        def pop_key(*names: str) -> str | None:
            key = next((unassigned[name] for name in names if name in unassigned), None)
            if key is not None:
                del unassigned[key]
                unassigned.pop(key.lower(), None)
            return key

        messages = pop_key(*self.messages)
        pair = next((pair for pair in self.pairs if unassigned.keys() >= set(pair)), None)
        if messages is None and pair:
            prompt = pop_key(pair[0])
            answer = pop_key(pair[1])
        else:
            answer = pop_key(*self.answers)
            prompt = None if messages else pop_key(*(name for name, _ in self.pairs))
        contexts = [] if messages else list(filter(None, map(pop_key, self.contexts)))
        optional_roles = (SYSTEM_COLUMNS, ("history",), TOOL_COLUMNS, REASONING_KEYS, REJECTED_COLUMNS)
        optional_keys = (pop_key(*names) if self.is_inferred else None for names in optional_roles)
        system, history, tools, reasoning, rejected = optional_keys
        if answer and answer.lower().startswith("label"):
            pop_key("label")  # next to label_text, it is the class index
        feedback = list(filter(None, map(pop_key, self.feedback)))
        return RowLayout(messages, prompt, answer, contexts, system, history, tools, reasoning, rejected, feedback)


def get_named_columns(options: ReadOptions) -> list[str]:
    return [name for name in (options.column, options.prompt_column, options.answer_column) if name is not None]


def choose_columns(profile: TableProfile, source: str, options: ReadOptions) -> Columns:
    profiles = dict(profile.columns)
    column, prompt, answer = (
        name if name is None else find_column(name, profile, source)
        for name in (options.column, options.prompt_column, options.answer_column)
    )
    if column is not None and (prompt or answer):
        raise TinyGPTError("Give --column for plain text, or --prompt-column and --answer-column for pairs.")
    generated_answer = None
    if has_generated_answers(profile, options):
        generated_answer = "answer"
        del profiles["answer"]
        if not (
            column
            or answer
            or any(
                name.lower() in (*MESSAGE_COLUMNS, *CHOSEN_COLUMNS, *ANSWER_COLUMNS, *LABEL_COLUMNS)
                for name in profiles
            )
        ):
            raise TinyGPTError(
                f"The column 'answer' of {source} is a model's output, and there is no column 'expected'. "
                "Name the target with --answer-column. To train on the model's output, give --answer-column answer."
            )

    if column is not None:
        return replace(_select_single_column(column, profiles[column]), feedback=(), is_inferred=False)
    if prompt or answer:
        columns = replace(_select_pair(prompt, answer, profiles, source), feedback=(), is_inferred=False)
    else:
        columns = replace(_infer_columns(profile, profiles, source), generated_answer=generated_answer)
    if not answer and not columns.texts and columns.resolve_layout(tuple(sorted(profiles))).answer == "answer":
        _check_single_target(profile, source)
    if columns.is_inferred and not _is_label_feedback(profile, profiles, source):
        return replace(columns, feedback=("kto_tag",))
    return columns


def _check_single_target(profile: TableProfile, source: str) -> None:
    """Raise if `answer` follows another target column, as it does in an --out file that has no marker."""
    for name in sorted(profile.names_before_answer - {"answer"}):
        is_label_of_same_type = name.lower() in LABEL_COLUMNS and name in profile.names_equal_to_answer
        if is_label_of_same_type or name.lower() in ANSWER_COLUMNS:
            raise TinyGPTError(
                f"{source} has two possible targets, {name!r} and 'answer', which may be a model's output. "
                f"Give --answer-column {name} or --answer-column answer."
            )


def _is_label_feedback(profile: TableProfile, profiles: dict[str, ColumnProfile], source: str) -> bool:
    answer_names = sorted(name for name in profiles if name.lower() in ANSWER_COLUMNS)
    if not profile.is_label_feedback(answer_names):
        return False
    if name := next(filter(profile.may_be_label_class, answer_names), None):
        raise TinyGPTError(
            f"The column 'label' of {source} is ambiguous: it may be the class of {name!r}, or binary feedback. "
            f"To read every row, give --answer-column {name}. "
            "To skip the rows whose label is false or 0, rename the column to 'kto_tag'."
        )
    return True


def find_column(name: str, profile: TableProfile, source: str) -> str:
    """Return the table's column that matches `name`, ignoring case if there is no exact match."""
    spellings = {key.lower(): key for key in profile.columns} | {key: key for key in profile.columns}
    key = spellings.get(name) or spellings.get(name.lower())
    if key is not None and ("." not in key or profile.columns[key].non_empty_count):
        return key
    other_profiles = {other: column for other, column in profile.columns.items() if other != key}
    raise TinyGPTError(f"{source} has no column {name!r}. Its columns are: {format_column_names(other_profiles)}.")


def has_generated_answers(profile: TableProfile, options: ReadOptions) -> bool:
    """`eval --out` and `generate --out` append `answer` to the input row, which has the target under another name."""
    if "answer" not in profile.columns or "answer" in map(str.lower, get_named_columns(options)):
        return False
    marker_names = (GENERATED_MARKER, "expected", "expected_log_probability")
    return profile.is_model_output or not profile.columns.keys().isdisjoint(marker_names)


def _infer_columns(profile: TableProfile, profiles: dict[str, ColumnProfile], source: str) -> Columns:
    names_by_lowercase = {name.lower(): name for name in profiles}
    is_preference = not names_by_lowercase.keys().isdisjoint(
        CHOSEN_COLUMNS
    ) and not names_by_lowercase.keys().isdisjoint(REJECTED_COLUMNS)
    matches = [pair for pair in COLUMN_PAIRS if names_by_lowercase.keys() >= set(pair)]
    if answered_prompts := {name for name, answer in matches if answer not in LABEL_COLUMNS}:
        # A row whose answer is blank must not use its feedback label as the target.
        pairs = tuple(pair for pair in COLUMN_PAIRS if pair[1] not in LABEL_COLUMNS or pair[0] not in answered_prompts)
        return Columns(pairs=pairs, answers=(*CHOSEN_COLUMNS, *ANSWER_COLUMNS))
    if matches or is_preference or names_by_lowercase.keys() & MESSAGE_COLUMNS:
        return Columns()
    message_columns = [name for name in profiles if profiles[name].has_messages]
    if len(message_columns) == 1:
        return Columns(messages=(message_columns[0], *MESSAGE_COLUMNS))
    answer = next(
        (names_by_lowercase[name] for name in (*ANSWER_COLUMNS, *LABEL_COLUMNS) if name in names_by_lowercase), None
    )
    if answer and len(names_by_lowercase.keys() - ID_COLUMNS) > 1:
        return _select_pair(None, answer, profiles, source)  # such as tweet and label
    return Columns(texts=_select_text_columns(profile, profiles, source))


def _select_single_column(name: str, column: ColumnProfile) -> Columns:
    if column.has_objects:
        return Columns(messages=(name,), pairs=(), answers=())
    return Columns(texts=(name,))


def _select_pair(prompt: str | None, answer: str | None, profiles: dict[str, ColumnProfile], source: str) -> Columns:
    """Infer the unnamed member of the pair: a column with a conventional name, or else the only other column."""
    if prompt == answer:
        raise TinyGPTError("--prompt-column and --answer-column name the same column. For plain text, use --column.")
    other_names = [name for name in profiles if name not in (prompt, answer) and name.lower() not in ID_COLUMNS]
    other_names = [
        name for name in other_names if profiles[name].non_empty_count and name.lower() not in REJECTED_COLUMNS
    ]

    def find_candidates(conventional_names: tuple[str, ...]) -> tuple[str, ...]:
        if matches := tuple(
            name for candidate in conventional_names for name in other_names if name.lower() == candidate
        ):
            return tuple(name for name in matches if name.lower() not in LABEL_COLUMNS) or matches
        candidates = [
            name for name in other_names if name.lower() not in (*LABEL_COLUMNS, *SCORE_COLUMNS)
        ] or other_names
        if len(candidates) != 1:
            raise _build_ambiguity_error(source, profiles)
        return (candidates[0],)

    answers = (answer,) if answer else find_candidates((*CHOSEN_COLUMNS, *ANSWER_COLUMNS, *LABEL_COLUMNS))
    prompts = (prompt,) if prompt else find_candidates((*MESSAGE_COLUMNS, *PROMPT_COLUMNS, *TEXT_COLUMNS))
    columns = Columns(messages=(), pairs=tuple(product(prompts, answers)), answers=answers)
    return replace(columns, contexts=()) if prompt else columns


def _select_text_columns(profile: TableProfile, profiles: dict[str, ColumnProfile], source: str) -> tuple[str, ...]:
    if text_profiles := {name: column for name, column in profiles.items() if name.lower() in TEXT_COLUMNS}:
        if profile.has_several_texts:
            raise _build_ambiguity_error(source, text_profiles)
        return TEXT_COLUMNS
    texts = [name for name in profiles if profiles[name].text_length]
    texts = [name for name in texts if name.lower() not in ID_COLUMNS] or texts
    total_length = sum(column.text_length for column in profiles.values())
    for name in texts:  # such as a poem's lines, next to its title and author
        if profiles[name].has_lines and profiles[name].text_length > total_length / 2:
            return (name,)
    is_header = len(profiles) == 1 or all(any(map(str.isalpha, name)) for name in profiles)
    if len(texts) == 1 and is_header:
        return (texts[0],)
    candidates = {name: column for name, column in profiles.items() if name in texts or column.nested_example}
    raise _build_ambiguity_error(source, candidates if len(texts) > 1 and is_header else profiles)


def _build_ambiguity_error(source: str, profiles: dict[str, ColumnProfile]) -> TinyGPTError:
    return TinyGPTError(
        f"Which columns of {source} are the training data? For plain text, select one with --column: "
        f"{format_column_names(profiles)}. For pairs, give --prompt-column and --answer-column. "
        "If the table has no header, give numbers: --prompt-column 1 --answer-column 2. "
        "If it is not data, name the other files only."
    )


def format_column_names(profiles: dict[str, ColumnProfile]) -> str:
    """Format the names for an error message. A nested column is shown as its dotted paths."""
    paths = chain.from_iterable(list_paths(name, column.nested_example) for name, column in profiles.items())
    names = [path[:60] for path in islice(paths, MAX_LISTED_COLUMNS + 1)]
    if len(names) > MAX_LISTED_COLUMNS:
        names[-1] = "..."
    return ", ".join(names)
