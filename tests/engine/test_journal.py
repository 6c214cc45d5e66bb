"""The journal of unfinished images: replay, memory use and the size limit."""

import os
import tracemalloc

import numpy as np
import pytest
import torch
from toy_models import create_generator

import gcdbench
from gcdbench.attacks import Square
from gcdbench.defenses import OutputNoise
from gcdbench.engine import journal as journal_module
from gcdbench.engine.journal import Journal

IMAGE_INDICES = np.arange(4)


def build_step(step, images=IMAGE_INDICES, counter_width=3, answer_width=2):
    """Return checksums, counters and answers that are unique to each image and step."""
    record_ids = 1000 * images + step
    counters = np.repeat(record_ids[:, None], counter_width, 1).astype(np.uint64)
    return record_ids / 10, counters, record_ids[:, None] + np.linspace(0, 0.5, answer_width)


def write_steps(directory, step_count, images=IMAGE_INDICES, **widths):
    journal = Journal(directory, images)
    for step in range(step_count):
        journal.write(images, step, *build_step(step, images, **widths))
    return journal


def count_replayed_steps(directory, images=IMAGE_INDICES, **widths):
    """Replay as a resumed run does, check every record, and return the count per image."""
    journal, step_counts, step = Journal(directory, images), np.zeros(len(images), int), 0
    while journal.has_cached_steps:
        checksums, counters, answers = build_step(step, images, **widths)
        if (is_cached := journal.get_cached_mask(images, step, checksums)).any():
            stored_counters, stored_answers = journal.read(images[is_cached], step)
            assert np.array_equal(stored_counters, counters[is_cached])
            assert np.array_equal(stored_answers, answers[is_cached])
        step_counts, step = step_counts + is_cached, step + 1
    return step_counts.tolist()


def measure_journal_bytes(directory):
    return sum(path.stat().st_size for path in directory.rglob("*.journal"))


@pytest.mark.parametrize("counter_width", [0, 1, 17])
def test_write_window_of_steps_replays_each_step(tmp_path, counter_width):
    image_indices, steps = np.tile(IMAGE_INDICES, 16), np.repeat(np.arange(16), 4)
    Journal(tmp_path, IMAGE_INDICES).write(
        image_indices, steps, *build_step(steps, image_indices, counter_width)
    )
    assert count_replayed_steps(tmp_path, counter_width=counter_width) == [16] * 4


def test_find_cached_other_checksum_ends_replay_of_that_image(tmp_path):
    write_steps(tmp_path, 2)
    journal = Journal(tmp_path, IMAGE_INDICES)
    expected = [True, False, True, True]
    assert (
        journal.get_cached_mask(IMAGE_INDICES, 0, build_step(0)[0] + [0, 0.1, 0, 0]).tolist()
        == expected
    )
    assert journal.get_cached_mask(IMAGE_INDICES, 1, build_step(1)[0]).tolist() == expected


def test_read_step_written_twice_returns_newer_answer(tmp_path):
    write_steps(tmp_path, 1)
    checksums, counters, answers = build_step(0)
    Journal(tmp_path, IMAGE_INDICES).write(IMAGE_INDICES, 0, checksums, counters, answers + 7)
    assert np.array_equal(Journal(tmp_path, IMAGE_INDICES).read(IMAGE_INDICES, 0)[1], answers + 7)


def test_journal_zeroed_and_truncated_records_replays_intact_prefix(tmp_path):
    write_steps(tmp_path, 5)
    (path,) = tmp_path.iterdir()
    words = np.fromfile(path, np.uint64).reshape(5, 4, -1)
    words[2, 0], words[3, 1, -2] = 0, 0
    path.write_bytes(words.tobytes()[:-3])
    assert count_replayed_steps(tmp_path) == [2, 3, 5, 4]


def test_journal_legacy_and_other_width_files_are_not_replayed(tmp_path):
    (legacy_path := tmp_path / f"17-10-{10**18}{'a' * 32}.bin").write_bytes(bytes(range(240)) * 4)
    write_steps(tmp_path, 6, counter_width=17)
    write_steps(tmp_path, 2)
    assert count_replayed_steps(tmp_path) == [2] * 4
    assert not legacy_path.exists()


def test_find_cached_file_deleted_by_other_process_returns_false(tmp_path):
    writer, reader = write_steps(tmp_path, 1), Journal(tmp_path, IMAGE_INDICES)
    writer.discard_images(IMAGE_INDICES.tolist())
    assert not list(tmp_path.iterdir())
    assert not reader.get_cached_mask(IMAGE_INDICES, 0, build_step(0)[0]).any()


@pytest.mark.parametrize(("answer_width", "step_count"), [(1000, 40), (10, 1000)])
def test_journal_resume_peak_memory_is_fraction_of_size(tmp_path, answer_width, step_count):
    image_indices, widths = np.arange(100), {"answer_width": answer_width, "counter_width": 17}
    write_steps(tmp_path, step_count, image_indices, **widths)
    tracemalloc.start()
    journal = Journal(tmp_path, image_indices)
    for step in range(10):
        assert journal.get_cached_mask(
            image_indices, step, build_step(step, image_indices)[0]
        ).all()
        journal.read(image_indices, step)
    peak_bytes = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak_bytes < measure_journal_bytes(tmp_path) / 5


def test_write_sibling_journals_share_size_limit(tmp_path, monkeypatch):
    monkeypatch.setattr(journal_module, "MAX_TOTAL_BYTES", 2**20)
    monkeypatch.setattr(journal_module, "CHUNK_BYTES", 2**12)
    journals = [Journal(tmp_path / directory_name, IMAGE_INDICES) for directory_name in "abcd"]
    for step in range(20):
        for journal in journals:
            journal.write(IMAGE_INDICES, step, *build_step(step, answer_width=1000))
    assert 0.95 * 2**20 < measure_journal_bytes(tmp_path) <= 2**20
    assert count_replayed_steps(tmp_path / "d", answer_width=1000) == [8] * 4


def test_write_at_size_limit_deletes_only_stale_journals(tmp_path, monkeypatch):
    for directory_name in "stale", "recent":
        write_steps(tmp_path / directory_name, 10)
    os.utime(next((tmp_path / "stale").iterdir()), (0, 0))
    monkeypatch.setattr(journal_module, "MAX_TOTAL_BYTES", measure_journal_bytes(tmp_path))
    write_steps(tmp_path / "new", 10)
    step_counts = [
        count_replayed_steps(tmp_path / directory_name)[0]
        for directory_name in ("stale", "recent", "new")
    ]
    assert step_counts == [0, 10, 10]


def test_audit_resumed_past_size_limit_equals_uninterrupted(tmp_path, monkeypatch):
    class Model:
        deterministic, image_count, max_image_count = True, 0, np.inf

        def __call__(self, images):
            self.image_count += len(images)
            if self.image_count > self.max_image_count:
                raise KeyboardInterrupt
            return images.flatten(1).double() @ weights

    weights = torch.randn(48, 1000, generator=create_generator()).double()
    images = torch.rand(6, 3, 4, 4, generator=create_generator())

    def run_audit(directory_name, max_image_count=np.inf):
        model = Model()
        labels, model.max_image_count = model(images).argmax(1), max_image_count
        options = {"attacks": {"square": Square(eps=0.002)}, "queries": 60}
        defenses, directory = {"noise": OutputNoise(sigma=1e-3)}, tmp_path / directory_name
        audit = gcdbench.audit(
            model, images, labels, defenses=defenses, results_dir=directory, **options
        )
        return audit.runs[0].rows, model.image_count

    monkeypatch.setattr(journal_module, "MAX_TOTAL_BYTES", 2**20)
    expected_rows, total_count = run_audit("uninterrupted")
    with pytest.raises(KeyboardInterrupt):
        run_audit("resumed", total_count - 30)
    assert 0.9 * 2**20 < measure_journal_bytes(tmp_path / "resumed") <= 2**20
    rows, resumed_count = run_audit("resumed")
    assert rows.equals(expected_rows)
    assert resumed_count < total_count - 100
