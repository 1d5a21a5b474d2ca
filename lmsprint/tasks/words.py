"""The units that ROUGE-L and an answer's F1 count: words, or characters where a script has no
spaces. A combining mark, such as a vowel sign, stays with its letter."""

import string
import unicodedata

import regex

SCRIPTS = (
    "Han",
    "Hiragana",
    "Katakana",
    "Bopomofo",
    "Yi",
    "Thai",
    "Lao",
    "Khmer",
    "Myanmar",
    "Tibetan",
)
UNSPACED = "[" + "".join(rf"\p{{sc={script}}}" for script in SCRIPTS) + "ー]"
OTHER = rf"(?:(?!{UNSPACED})[\p{{L}}\p{{N}}])"
CHARACTER = rf"(?=[\p{{L}}\p{{N}}]){UNSPACED}\p{{M}}*"
WORD = rf"{CHARACTER}|{OTHER}(?:{OTHER}|[\p{{M}}\u200c\u200d])*"
OTHER_PUNCTUATION = r"(?![\0-\u036f\u2000-\u206f])\p{P}"  # than English has, such as 。 and ।
ASCII_PUNCTUATION = str.maketrans("", "", string.punctuation)


def rouge_words(text: str) -> list[str]:
    return regex.findall(WORD, unicodedata.normalize("NFC", text.lower()))


def answer_words(text: str) -> list[str]:
    """In English, exactly SQuAD's: no case, no articles and no ASCII punctuation."""
    text = unicodedata.normalize("NFC", text.lower()).translate(ASCII_PUNCTUATION)
    text = regex.sub(r"\p{P}" if regex.search(UNSPACED, text) else OTHER_PUNCTUATION, "", text)
    text = regex.sub(r"(?<![\p{L}\p{N}\p{M}])(a|an|the)(?![\p{L}\p{N}\p{M}])", " ", text)
    return regex.sub(CHARACTER, r" \g<0> ", text).split()
