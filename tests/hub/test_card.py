import pytest
from huggingface_hub import RepoCard
from hypothesis import given
from hypothesis import strategies as st

from ttbundle.runtime.base.errors import Failure
from ttbundle.ship.hub.card import merged_card

OLD = '---\nlicense: "mit"\ntags: ["vllm", "p150x2"]\n---\n\n# tiny\n\nTwo chips.\n\nHow to serve.\n'
NEW = (
    '---\nlicense: "cc-by-nc-4.0"\ntags: ["vllm", "p150x4"]\n---\n\n# tiny\n\nFour chips.\n\nHow to serve.\n'
)


def test_the_authors_text_and_tags_stay_while_generated_ones_are_replaced():
    authors = "---\nlanguage: en\ntags: tt-model-catalog\n---\nMy café's model.\n"
    card = RepoCard(merged_card(NEW, merged_card(OLD, authors) + "\nThanks.\n"))
    tags = ["vllm", "p150x4", "tt-model-catalog"]
    assert card.data.to_dict() == {"license": "cc-by-nc-4.0", "language": "en", "tags": tags}
    assert card.text.index("My café's") < card.text.index("Four chips") < card.text.index("Thanks.")
    assert "Two chips" not in card.text


def test_a_value_that_the_author_changed_stays():
    edited = merged_card(OLD, "").replace("license: mit", "license: other")
    assert RepoCard(merged_card(NEW, edited)).data.license == "other"


@given(st.text(alphabet="ab\n #:<!>{}"))
def test_any_text_is_kept_and_a_second_merge_changes_nothing(text):
    card = merged_card(OLD, text)
    assert text.strip() in card
    assert merged_card(OLD, card) == card


def test_broken_metadata_is_refused_rather_than_dropped():
    with pytest.raises(Failure, match="not valid YAML"):
        merged_card(OLD, "---\ntags: [a\n---\ntext")
