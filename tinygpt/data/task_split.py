"""Selects the validation rows of a task table: stratified by label, and independent of the row order."""

import random
from collections import Counter, defaultdict
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field

from tinygpt.data.deduplication.near_duplicates import DuplicateIndex, TaskRow
from tinygpt.data.readers.text import Document

# (fraction of the table, maximum row count). The tier that gives the most validation rows applies.
VALIDATION_TIERS = ((0.2, 50), (0.1, 200), (0.03, 2000))
MAX_REMOVED_FRACTION = 0.2  # of the table: the validation rows and their duplicates
SUFFICIENT_ROWS = 100  # beyond this many validation rows, duplicates count towards the target size
CANDIDATES_PER_ROW = 3
MIN_CANDIDATES = 1000  # enough to estimate word frequencies


@dataclass
class Group:
    """A candidate row, with the rows that are excluded from training if it is held out: itself and its duplicates."""

    row: TaskRow
    members: Counter[tuple[int, str]] = field(default_factory=Counter)  # row counts by (prompt key, label)
    size: int = 0
    character_count: int = 0


def compute_validation_size(row_count: int) -> int:
    return max(1, *(min(int(fraction * row_count), limit) for fraction, limit in VALIDATION_TIERS))


def select_validation_groups(read_rows: Callable[[], Iterable[Document]], row_count: int) -> list[Group]:
    """Return disjoint groups. Only `Group.row` is scored, so the scored rows are independent samples."""
    target_size = compute_validation_size(row_count)
    max_removed = max(int(MAX_REMOVED_FRACTION * row_count), 1)
    candidates = _sample_candidates(read_rows(), max(CANDIDATES_PER_ROW * target_size, MIN_CANDIDATES))
    groups, label_counts = _collect_groups(candidates, read_rows(), max_removed)

    # Answers are labels if they usually recur outside their own group. Otherwise the table is one stratum.
    has_labels = 2 * sum(label_counts[group.row.label] > group.size for group in groups) >= len(groups)
    if has_labels:
        groups = _interleave_labels(groups, label_counts)
    else:
        groups.sort(key=lambda group: group.size > 1)

    selected: list[Group] = []
    removed_keys: set[int] = set()
    removed_labels: Counter[str] = Counter()
    removed_count = 0
    for group in groups:
        if len(selected) >= target_size or (removed_count >= target_size and len(selected) >= SUFFICIENT_ROWS):
            break
        keys = {key for key, _ in group.members}
        if removed_count + group.size > max_removed or not removed_keys.isdisjoint(keys):
            continue
        labels = Counter(label for _, label in group.members.elements())
        if has_labels and any(removed_labels[label] + count >= label_counts[label] for label, count in labels.items()):
            continue  # every class keeps a training row
        selected.append(group)
        removed_keys |= keys
        removed_labels.update(labels)
        removed_count += group.size
    return selected


def remove_duplicated_rows(validation: list[Document], training: Iterable[Document]) -> list[Document]:
    """Return the validation rows that have no duplicate or near-duplicate in a training set that cannot change."""
    index = DuplicateIndex(list(map(TaskRow, validation)))
    duplicated = {match for document in training for match in index.find_duplicates(TaskRow(document))}
    return [document for position, document in enumerate(validation) if position not in duplicated]


def _sample_candidates(documents: Iterable[Document], count: int) -> list[TaskRow]:
    """Return one row for each of the `count` smallest prompt keys. Keys are hashes, so the sample is uniform."""
    rows: dict[int, TaskRow] = {}
    for row in map(TaskRow, documents):
        if row.key not in rows or row.document.text < rows[row.key].document.text:
            rows[row.key] = row
        if len(rows) > 2 * count:
            rows = {key: rows[key] for key in sorted(rows)[:count]}
    return [rows[key] for key in sorted(rows)[:count]]


def _collect_groups(
    candidates: list[TaskRow], documents: Iterable[Document], max_size: int
) -> tuple[list[Group], Counter[str]]:
    """Return each candidate's group, and the row counts of the candidates' labels."""
    index = DuplicateIndex(candidates)
    groups = list(map(Group, candidates))
    label_counts = Counter({row.label: 0 for row in candidates})
    for row in map(TaskRow, documents):
        if row.label in label_counts:
            label_counts[row.label] += 1
        for match in index.find_duplicates(row):
            group = groups[match]
            group.size += 1
            group.character_count += len(row.document.text)
            if group.size <= max_size:  # a larger group is never selected
                group.members[row.key, row.label] += 1
    return groups, label_counts


def _interleave_labels(groups: list[Group], label_counts: Counter[str]) -> list[Group]:
    """Systematic sampling: in every prefix of the result, labels occur in proportion to their row counts.

    Within a label, rows without duplicates come first, since holding them out removes nothing else from training.
    """
    strata = defaultdict[str, list[Group]](list)
    for group in sorted(groups, key=lambda group: group.size > 1):
        strata[group.row.label].append(group)
    priorities = {}
    for label, stratum in strata.items():
        offset = random.Random(stratum[0].row.key).random()
        for rank, group in enumerate(stratum):
            priorities[group.row.key] = (rank + offset) / label_counts[label]
    return sorted(groups, key=lambda group: priorities[group.row.key])
