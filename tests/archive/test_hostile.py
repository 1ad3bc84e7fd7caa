"""Archives that `pack` would never write."""

import hashlib
import json

import pytest
import zstandard
from hypothesis import given
from hypothesis import strategies as st

from ttbundle.runtime.base.errors import Failure
from ttbundle.ship.archive import layout
from ttbundle.ship.archive.layout import (
    FILE,
    FOLDER,
    LINK,
    MANIFEST,
    MAX_BYTES,
    MAX_ENTRIES,
    SHARED,
    BadArchive,
    Member,
    safe_members,
)
from ttbundle.ship.archive.unpack import unpack

X = hashlib.sha256(b"x").hexdigest()


def file(path):
    return Member(FILE, path, 1, X)


def link(path, target):
    return Member(LINK, path, 0, target)


BUNDLE = [
    Member(FOLDER, ".ttbundle"),
    *map(file, (".ttbundle/plan.json", ".ttbundle/files.json", "bundle.lock")),
]


def start(rows, **head):
    head = {"format": 1, "name": "top", "digest": f"sha256:{X}", "entries": len(rows)} | head
    listing = "".join(json.dumps(row) + "\n" for row in (head, *rows)).encode()
    first = layout.header("top", Member(FILE, MANIFEST, len(listing)))
    return first + listing + layout.padding(len(listing)) + layout.header("top", Member(FOLDER, ""))


def body(entries):
    return b"".join(
        layout.header("top", each) + b"x" * each.size + layout.padding(each.size) for each in entries
    )


@pytest.fixture
def refusal(tmp_path):
    def refusal(data, compress=zstandard.compress):
        (tmp_path / "archive").write_bytes(compress(data))
        with pytest.raises(Failure) as caught:
            unpack(tmp_path / "archive", tmp_path / "out", {})
        assert [path.name for path in tmp_path.iterdir()] == ["archive"]
        return str(caught.value)

    return refusal


@pytest.mark.parametrize(
    ("rows", "cause"),
    [
        ([file("../escaped")], "leaves the folder"),
        ([file("/escaped")], "leaves the folder"),
        ([file(".ttbundle/../../escaped")], "leaves the folder"),
        ([file("a\0b")], "leaves the folder"),
        ([file("a/" * 70 + "a")], "too deep"),
        ([link("a", "/")], "may leave"),
        ([link("a", "..")], "may leave"),
        ([link("a", "")], "may leave"),
        ([link(".ttbundle/up", ".."), link("a", ".ttbundle/up/..")], "may leave"),
        ([link("a", ".ttbundle"), file("a/b")], "behind a link"),
        ([link("a", "bundle.lock"), file("a")], "taken"),
        ([Member(FOLDER, ".ttbundle/pending")], "taken"),
        ([Member(SHARED, "a", 0, "bundle.lock")], "hard link"),
        (
            [
                Member(FOLDER, "weights"),
                Member(SHARED, "weights/a.safetensors", 0, "weights/../../a.safetensors"),
            ],
            "hard",
        ),
        ([Member("fifo", "a")], "neither a file"),
        ([Member(FILE, "a", -1, X)], "damaged"),
        ([Member(FILE, "a", 1.0, X)], "damaged"),
        ([file("\ud800")], "damaged"),
        ([file("a" * 20_000)], "damaged"),
        ([[[]] * 4], "damaged"),
        ([None], "damaged"),
        ([Member(FILE, "a", 1 << 59, X)], "the archive would take"),
    ],
)
def test_a_bad_entry_is_refused_before_anything_is_written(refusal, rows, cause):
    assert cause in refusal(start([*BUNDLE, *rows]))


@pytest.mark.parametrize(
    ("data", "cause"),
    [
        (start(BUNDLE, format=3), "Upgrade ttbundle"),
        (start(BUNDLE, name="../top"), "damaged"),
        (start(BUNDLE, entries=MAX_ENTRIES + 1), "at most 500,000"),
        (layout.header("top", Member(FILE, MANIFEST, MAX_BYTES + 1)), "list of files is over"),
        (start([file("a")]), "contains no bundle"),
        (body(BUNDLE), "not an archive that"),
        (start(BUNDLE) + body([*BUNDLE[:-1], BUNDLE[-1]._replace(size=9)]), "not contain what it declared"),
        (start(BUNDLE) + body([*BUNDLE[:-1], file("../escaped")]), "not contain what it declared"),
        (start(BUNDLE) + body(BUNDLE).replace(b"x\0", b"y\0"), "does not have the hash"),
        (start(BUNDLE) + body([*BUNDLE, file("more")]) + layout.END, "contains more"),
        (start(BUNDLE) + body(BUNDLE) + layout.END + b"more", "contains more"),
        (start(BUNDLE) + body(BUNDLE) + layout.END, "plan.json is damaged"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_an_archive_that_is_not_what_it_declares_is_refused(refusal, data, cause):
    assert cause in refusal(data)


@pytest.mark.parametrize("data", [b"", b"<html>Not found</html>", b"\x1f\x8b\x08\x00"])
def test_another_kind_of_file_is_refused(refusal, data):
    assert "not an archive that" in refusal(data, bytes)


def test_an_archive_is_refused_wherever_it_is_cut(refusal):
    data = zstandard.ZstdCompressor(write_checksum=True).compress(start(BUNDLE) + body(BUNDLE) + layout.END)
    for length in range(1, len(data)):
        assert "cut short" in refusal(data[:length], bytes)


@pytest.mark.parametrize("place", [0, layout.CHUNK, 2 * layout.CHUNK])
def test_a_changed_byte_is_found_in_any_part_of_a_large_file(refusal, place):
    content = b"x" * (2 * layout.CHUNK + 1)
    large = Member(FILE, "large", len(content), hashlib.sha256(content).hexdigest())
    data = bytearray(start([large, *BUNDLE]) + body([large, *BUNDLE]) + layout.END)
    assert "plan.json is damaged" in refusal(data), "as it is, it passes every check of the archive"
    data[data.index(content) + place] ^= 1
    assert "'large' in the archive does not have the hash" in refusal(data)


def paths(*parts):
    return st.lists(st.sampled_from(parts), min_size=1, max_size=4).map("/".join)


@given(
    st.lists(
        st.builds(link, st.sampled_from(["x", "y", "a/x", "a/a/y"]), paths("a", "x", "y", "..", ".")),
        max_size=30,
    )
)
def test_no_chain_of_accepted_links_leads_out(tmp_path_factory, links):
    root, accepted = tmp_path_factory.mktemp("links") / "top", [Member(FOLDER, "a"), Member(FOLDER, "a/a")]
    (root / "a/a").mkdir(parents=True)
    for each in links:
        try:
            accepted = list(safe_members([*accepted, each]))
        except BadArchive:
            continue
        (root / each.path).symlink_to(each.value)
    assert all(
        (root / each.path).resolve().is_relative_to(root) for each in accepted if (root / each.path).exists()
    )
