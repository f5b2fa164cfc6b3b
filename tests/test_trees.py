from collections import Counter, OrderedDict, defaultdict, deque, namedtuple

from restpoint._trees import leaves, tree_map

Pair = namedtuple("Pair", "a b")


def test_tree_map_keeps_each_kind_of_container():
    tree = [(1,), {2}, deque([3], 5), OrderedDict(a=4), Counter(b=5), defaultdict(list, c=6)]
    doubled = tree_map(lambda leaf, _: 2 * leaf, tree)
    assert doubled == [(2,), {4}, deque([6]), {"a": 8}, {"b": 10}, {"c": 12}]
    assert list(map(type, doubled)) == list(map(type, tree))
    assert (doubled[2].maxlen, doubled[5].default_factory) == (5, list)


def test_tree_map_maps_keys_only_when_asked_and_never_text():
    assert tree_map(lambda leaf, _: 2 * leaf, {1: 3, "a": "b"}) == {1: 6, "a": "bb"}
    assert tree_map(lambda leaf, _: 2 * leaf, {1: 3, "a": "b"}, keys=True) == {2: 6, "a": "bb"}


def test_both_walkers_give_the_same_paths_and_take_a_named_tuple_for_a_leaf():
    tree = {"x": [1, Pair(2, 3)], 7: {"y": "text"}}
    expected = [(("x", 0), 1), (("x", 1), Pair(2, 3)), ((7, "y"), "text")]
    seen = []
    tree_map(lambda leaf, path: seen.append((path, leaf)), tree)
    assert seen == expected
    assert list(leaves(tree, object)) == expected
    assert list(leaves(tree, int)) == expected[:1]
