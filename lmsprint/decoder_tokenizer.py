"""A decoder's tokenizer, which stays as it was released unless tokens are added by name."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import tokenizers
from tokenizers import AddedToken, processors

from lmsprint.errors import InputError
from lmsprint.files import read_json
from lmsprint.hub import is_on_hub, model_file
from lmsprint.tokenizer import Tokenizer, kept_settings, read_tokenizer

TEMPLATE_FILE = "chat_template.jinja"
TOOL_TEMPLATE_FILE = "additional_chat_templates/tool_use.jinja"
ROLES = "bos", "eos", "pad", "unk", "sep", "cls", "mask"


def _start_with(inner: tokenizers.Tokenizer, ids: Sequence[int]) -> None:
    tokens = {inner.id_to_token(i) or "": i for i in ids}
    inner.post_processor = processors.TemplateProcessing(
        single=[*tokens, "$A"], special_tokens=list(tokens.items())
    )


class DecoderTokenizer(Tokenizer):
    """`roles` maps `bos`, `eos`, `pad` and `unk` to their tokens. Generation stops at EOS, and at
    the ids in `stops`."""

    def __init__(
        self,
        inner: tokenizers.Tokenizer,
        name: str,
        roles: Mapping[str, str],
        template: str | None = None,
        stops: Sequence[int] = (),
        settings: Mapping[str, Any] | None = None,
    ):
        self.roles, self.template, self.settings = roles, template, settings or {}
        super().__init__(inner, name)
        self.generation_eos: int = inner.token_to_id(self.special["eos"]) or 0
        self.stops = list(dict.fromkeys([self.generation_eos, *stops]))
        # The special tokens that the tokenizer puts before any text.
        sample = inner.encode("a")
        self.prefix = sample.ids[: [*sample.special_tokens_mask, 0].index(0)]
        if sample.special_tokens_mask[-1:] == [1] and len(sample.ids) > len(self.prefix):
            _start_with(inner, self.prefix)  # or transformers would end each prompt with EOS

    @property
    def is_gpt2s(self) -> bool:
        """Whether transformers' GPT2Tokenizer, which has more options, would give the same ids."""
        return self.special["bos"] == "<|endoftext|>" and not self.prefix and bool(self.fast)

    def _add_special_tokens(self) -> tuple[str, ...]:
        roles = {k: v for k, v in self.roles.items() if self.inner.token_to_id(v) is not None}
        named = tuple(dict.fromkeys(roles[role] for role in ("bos", "eos") if role in roles))
        if not (ends := self._known_bos_eos() or named):
            raise InputError(
                f"{self.name} has no token that ends a text; name its eos_token in a "
                "tokenizer_config.json beside it"
            )
        self.special = {"bos": ends[0], "eos": ends[-1]} | roles
        self._add_missing([*ends, *self.special.values()])
        return ends

    @classmethod
    def for_new_model(cls, tokenizer: Tokenizer) -> "DecoderTokenizer":
        """A prompt will start with BOS, as documents did in training, and get no EOS."""
        inner = tokenizers.Tokenizer.from_str(tokenizer.inner.to_str())
        _start_with(inner, [tokenizer.bos_id])
        pad = {"pad": tokenizer.special["pad"]} if "pad" in tokenizer.special else {}
        return cls(inner, tokenizer.name, pad)

    def changed(
        self, added: Sequence[str] = (), template: str | None = None, eos: int | None = None
    ) -> "DecoderTokenizer":
        """A copy with `added` special tokens, another chat template, or another EOS."""
        inner = tokenizers.Tokenizer.from_str(self.inner.to_str())
        known = {token.content for token in self.control_tokens().values()}
        inner.add_special_tokens([token for token in added if token not in known])
        if template or self.template:  # else Llama's normalizer hides a </s> that follows a word
            for token in (token for token in self.control_tokens().values() if token.normalized):
                strips = {"lstrip": token.lstrip, "rstrip": token.rstrip}
                inner.add_special_tokens([AddedToken(token.content, normalized=False, **strips)])
        # If the template uses eos_token, that must go on meaning the old EOS.
        roles = dict(self.special)
        if eos is not None and "eos_token" not in (template or self.template or ""):
            roles["eos"] = inner.id_to_token(eos) or ""
        stops = [*self.stops, *([] if eos is None else [eos])]
        template = template or self.template
        return DecoderTokenizer(inner, self.name, roles, template, stops, self.settings)

    def prompt(self, text: str) -> np.ndarray:
        """The ids that transformers would give, except that spelled special tokens stay text, and
        an empty prompt becomes BOS."""
        return np.array([*self.prefix, *self.encode(text).tolist()] or [self.bos_id], np.int64)

    @property
    def generation_ids(self) -> dict[str, Any]:
        ids = {role: self.inner.token_to_id(token) for role, token in self.special.items()}
        return {
            "bos_token_id": ids["bos"],
            "eos_token_id": self.stops if self.stops[1:] else self.stops[0],
            "pad_token_id": ids.get("pad"),
        }

    def save(self, folder: Path) -> None:
        super().save(folder)
        if self.template:
            (folder / TEMPLATE_FILE).write_text(self.template, encoding="utf-8")


def _template_file(home: str, name: str = TEMPLATE_FILE) -> str | None:
    """A template's text. A link out of its folder is refused, since any file would pass for a
    template and be copied into the export."""
    if (path := model_file(home, name)) is None:
        return None
    in_hub_cache = "snapshots" in path.parent.resolve().parts
    is_blob = in_hub_cache and "blobs" in path.resolve().parts
    if path.resolve().parent != path.parent.resolve() and not is_blob:
        raise InputError(
            f"{path} links to a file outside its folder; put the template itself there"
        )
    return path.read_text(encoding="utf-8-sig")


def _chat_template(home: str | None, listed: Any) -> str | None:
    """Where a model has a second template for conversations with tools, the two become one."""
    if home and (usual := _template_file(home)):
        second = _template_file(home, TOOL_TEMPLATE_FILE)
    elif isinstance(listed, list):
        named = {entry["name"]: entry["template"] for entry in listed}
        usual, second = named["default"], named.get("tool_use")
    else:
        return listed
    if not second:
        return usual
    # The empty expressions keep the tags from trimming the templates' own spaces.
    second, usual = (t.removesuffix("\n") + "{{ '' }}" for t in (second, usual))
    return f"{{% if tools is not none %}}\n{second}{{% else %}}\n{usual}{{% endif %}}"


def load_decoder_tokenizer(name: str, merges: str | None = None) -> DecoderTokenizer:
    """A model's tokenizer or any --tokenizer, with the special tokens, chat template and stop
    tokens that the files beside it name."""
    path = Path(name).expanduser()
    inner, _ = read_tokenizer(name, merges)
    folder_or_hub_id = name if "/" in name or not is_on_hub(name) else None
    home = str(path.parent.resolve()) if path.is_file() else folder_or_hub_id

    def beside(file: str) -> Any:
        return (found := home and model_file(home, file)) and read_json(found)

    file = "tokenizer_config.json"
    try:
        settings = beside(file) or {}
        spelled = {role: settings.get(f"{role}_token") for role in ROLES}
        roles = {k: v if isinstance(v, str) else v["content"] for k, v in spelled.items() if v}
        template = _chat_template(home, settings.get("chat_template"))
        file = "generation_config.json"
        stops = (beside(file) or {}).get("eos_token_id") or []
        stops = [int(stop) for stop in (stops if isinstance(stops, list) else [stops])]
    except (ValueError, KeyError, TypeError, AttributeError) as error:
        raise InputError(f"{file} of {name} is damaged ({error!r}); fetch it again") from None
    others = {key: value for key, value in settings.items() if not key.endswith("_token")}
    return DecoderTokenizer(inner, name, roles, template, stops, kept_settings(others))
