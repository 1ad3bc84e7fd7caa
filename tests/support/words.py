"""Arguments that some file format would like to take for its own syntax."""

from hypothesis import strategies as st

_TRAPS = [
    *" \t\n\r\"'\\%$;#:&*!|>{}[]@`~,-",
    "%h",
    "$$",
    "$(A)",
    "${A}",
    "\\n",
    "\\x41",
    "<<EOF",
    "\x85\u2028",
]
_SCALARS = ["y", "no", "1e3", "0o7", "010", "null", "1:30"]
_PIECES = st.sampled_from([*_TRAPS, *_SCALARS]) | st.characters(codec="utf-8", exclude_characters="\0")

arguments = st.lists(
    st.lists(_PIECES, max_size=8).map("".join).filter(lambda word: not word.startswith("-")),
    min_size=1,
    max_size=12,
).map(lambda names: ["--served-model-name", *names])
