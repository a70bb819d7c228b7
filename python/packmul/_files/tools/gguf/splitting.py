"""How text is split before byte-pair encoding. A GGUF file has only llama.cpp's name for that."""

from dataclasses import dataclass
from typing import Any

_GPT2 = r"'s|'t|'re|'ve|'m|'ll|'d| ?\p{L}+| ?\p{N}+| ?[^\s\p{L}\p{N}]+|\s+(?!\S)|\s+"
_CONTRACTION = r"(?:'[sS]|'[tT]|'[rR][eE]|'[vV][eE]|'[mM]|'[lL][lL]|'[dD])"
_LEAD = r"[^\r\n\p{L}\p{N}]?"
_SPACES = r"\s*[\r\n]+|\s+(?!\S)|\s+"
_THREE_DIGITS = r"\p{N}{1,3}"
# llama.cpp tells capitals from small letters only in ASCII.
_UPPER, _LOWER = (rf"[\p{{L}}\p{{M}}&&[^{other}]]" for other in ("a-z", "A-Z"))


def _by_words(digits: str, letters: str = r"\p{L}") -> str:
    marks = rf" ?[^\s{letters}\p{{N}}]+[\r\n]*"
    return "|".join((_CONTRACTION, f"{_LEAD}[{letters}]+", digits, marks, _SPACES))


def _by_case(digits: str, ending: str = "") -> str:
    words = (f"{_LEAD}{_UPPER}*{_LOWER}+{ending}", f"{_LEAD}{_UPPER}+{_LOWER}*{ending}")
    return "|".join((*words, digits, r" ?[^\s\p{L}\p{N}]+[\r\n/]*", _SPACES))


@dataclass(frozen=True)
class Splitting:
    names: str  # the first is the one that is written
    patterns: tuple[str, ...]  # each splits the pieces that the last one left
    takes_whole_words: bool = False  # a piece that is a token is not built up by merges
    adds_bos: bool = False  # unless the file says

    def pre_tokenizer(self) -> Any:
        from tokenizers import Regex, pre_tokenizers

        steps = [pre_tokenizers.Split(Regex(pattern), "isolated") for pattern in self.patterns]
        as_bytes = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
        return pre_tokenizers.Sequence([*steps, as_bytes])


SPLITTINGS = (
    Splitting(
        "gpt-2 phi-2 mpt olmo jais trillion granite-docling mellum gigachat a.x-4.0 exaone4",
        (_GPT2,),
    ),
    Splitting(
        "smollm starcoder refact command-r codeshell exaone minerva-7b mellum2", (r"\p{N}", _GPT2)
    ),
    Splitting(
        "llama-bpe llama3 llama-v3 falcon3 falcon-h1 midm-2.0 lfm2",
        (_by_words(_THREE_DIGITS),),
        True,
        True,
    ),
    Splitting("dbrx smaug-bpe chatglm-bpe", (_by_words(_THREE_DIGITS),)),
    Splitting(
        "qwen2 deepseek-r1-qwen stablelm2 megrez hunyuan solar-open kormo", (_by_words(r"\p{N}"),)
    ),
    Splitting("qwen35", (_by_words(r"\p{N}", r"\p{L}\p{M}"),)),
    Splitting("tekken pixtral", (_by_case(r"\p{N}"),), True, True),
    Splitting("gpt-4o llama4 kanana2 minimax-m2", (_by_case(_THREE_DIGITS, f"{_CONTRACTION}?"),)),
    Splitting("falcon", (r"[\p{P}$+<=>^~|`]+", _GPT2, "[0-9][0-9][0-9]")),
    Splitting("default", (r"[\p{P}$+<=>^~|]+", _GPT2, r"\p{N}+", "[0-9][0-9][0-9]")),
    Splitting(
        "deepseek-coder",
        (r"[\r\n]", r"\s?\p{L}+", r"\s?\p{P}+", "[\u0800-\u9fa5\uac00-\ud7ff]+", r"\p{N}"),
    ),
)

# Text on which the splittings all differ.
_PROBE = (
    "He's THEY'LL camelCase 1234567 a1 x = (y+z);\r\n\n  two  spaces\t.tab ///\n/end `q` $5 "
    "e\u0301te \u4e2d\u6587 \U0001f600\U0001f680 ... 3.14\n \n   "
)


def named(name: str) -> Splitting | None:
    return next((each for each in SPLITTINGS if name in each.names.split()), None)


def like(pre_tokenizer: Any, takes_whole_words: bool) -> Splitting | None:
    """The one that splits as a tokenizer does."""

    def pieces(of: Any) -> list[str]:
        return [piece for piece, _ in of.pre_tokenize_str(_PROBE)]

    wanted = pieces(pre_tokenizer)
    alike = [each for each in SPLITTINGS if pieces(each.pre_tokenizer()) == wanted]
    return min(alike, key=lambda each: each.takes_whole_words != takes_whole_words, default=None)
