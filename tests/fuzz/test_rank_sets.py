from dsdebug.rankset import parse_ranks


def test_thousands_of_overlapping_ranges_give_each_rank_once():
    assert parse_ranks(",".join(["5-99999"] * 5000 + ["1", "0-2"])) == {0, 1, 2, *range(5, 100_000)}
