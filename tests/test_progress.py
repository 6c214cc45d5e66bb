"""Query counts by stage."""

from types import SimpleNamespace

from gcdbench.progress import QueryCounter, QueryCounts, report_queries, track_stage


def test_track_stage_nested_stage_counts_each_evaluation_once():
    model, counter = SimpleNamespace(evaluation_count=7), QueryCounter()
    with counter.activate(), track_stage("outer", 100, model):
        model.evaluation_count += 10
        with track_stage("inner", 50, model):
            model.evaluation_count += 20
            assert counter.get_counts() == QueryCounts("inner", 30, 120, 150)
        assert counter.get_counts() == QueryCounts("outer", 30, 90, 150)
    assert counter.get_counts() == QueryCounts("", 30, 0, 150)


def test_report_queries_replaces_evaluations_until_the_next_one():
    model, counter = SimpleNamespace(evaluation_count=0), QueryCounter()
    with counter.activate(), track_stage("attacks", 100, model):
        model.evaluation_count += 30
        report_queries(8, 60)
        assert counter.get_counts() == QueryCounts("attacks", 8, 52, 100)
        model.evaluation_count += 2
        assert counter.get_counts() == QueryCounts("attacks", 10, 50, 100)
