from triton_omni.api.images import Size
from triton_omni.coordinator.span_tree import ImageSpan, SpanTree, TextSpan

SYSTEM, PROMPT, SOURCE = TextSpan((1, 2)), TextSpan((3, 4, 5)), ImageSpan(0, Size(14, 14), 3)


def edit():
    return SpanTree(
        {"gen": [SYSTEM, SOURCE, PROMPT], "cfg_text": [SYSTEM, SOURCE], "cfg_img": [SYSTEM, PROMPT]}
    )


def compute(tree):
    """Give every span that can start a stand-in for its ticket, until none is left."""
    waves = []
    while ready := tree.start_ready():
        waves.append(ready)
        for span in ready:
            tree.publish(span, f"ticket {span}")
    return waves


def test_equal_beginnings_are_one_span_and_each_starts_once():
    tree = edit()
    assert tree.branches == {"gen": [0, 1, 2], "cfg_text": [0, 1], "cfg_img": [0, 3]}
    assert (tree.start_ready(), tree.start_ready()) == ([0], [])
    tree.publish(0, "first")
    tree.publish(0, "late")
    assert compute(tree) == [[1, 3], [2]]
    assert tree.prefix_of(2) == ("first", "ticket 1")


def test_a_branch_that_grows_is_not_whole_until_its_new_span_is():
    tree = edit()
    compute(tree)
    new = tree.extend("gen", TextSpan((6,)))
    assert tree.join(tree.branches) is None
    assert tree.join(["cfg_img"]) == {"cfg_img": ("ticket 0", "ticket 3")}
    assert compute(tree) == [[new]]
    assert tree.join(tree.branches)["gen"] == ("ticket 0", "ticket 1", "ticket 2", f"ticket {new}")


def test_a_branch_that_grows_along_another_computes_nothing():
    tree = edit()
    compute(tree)
    tree.extend("cfg_text", PROMPT)
    assert compute(tree) == []
    assert tree.branches["cfg_text"] == tree.branches["gen"]


def test_the_outline_shows_a_thought_as_one_span_of_its_branch():
    tree = edit()
    for ids in (6, 7), (8,):
        tree.extend("gen", TextSpan(ids, "thought"))
    assert [(node["kind"], node["tokens"], node["parent"], node["cached"]) for node in tree.outline({0})] == [
        ("text", 2, None, True),
        ("vit", 3, 0, False),
        ("text", 3, 1, False),
        ("thought", 3, 2, False),
        ("text", 3, 0, False),
    ]
