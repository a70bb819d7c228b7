"""The arguments of every command, and what happens when one fails."""

import argparse
import contextlib
import functools
import importlib
import io
import os
import re
import signal
import sys
import warnings
from collections.abc import Sequence
from pathlib import Path

import packmul
from packmul import _core, _extras
from packmul._cli import inspect, rewrite, selftest
from packmul._cli.failures import describe
from packmul._cli.parsing import Claim, Parser
from packmul._cli.text import note, printable
from packmul._dtypes import FLOAT_NAMES
from packmul._files.stand_ins import with_real_names
from packmul._files.tools import TARGETS
from packmul._recipe import CALIBRATION_TOKENS


class _Version(argparse.Action):
    """Finding the version takes longer than reading a prompt, so it waits until it is asked for."""

    def __call__(self, parser: argparse.ArgumentParser, *_: object, **__: object) -> None:
        print(f"packmul {packmul.__version__}")
        parser.exit()


def _positive(text: str) -> int:
    if not text.isdecimal() or int(text) < 1:
        raise argparse.ArgumentTypeError(f"must be a positive whole number, not '{text}'")
    return int(text)


def _tokens(text: str) -> int:
    if _positive(text) < 2:
        raise argparse.ArgumentTypeError(f"must be at least 2, not {text}")
    return int(text)


def _count(text: str, least: int = 0) -> int:
    if not (text.isdecimal() and least <= int(text) <= 65535):
        raise argparse.ArgumentTypeError(f"must be from {least} to 65535, not '{text}'")
    return int(text)


def _gigabytes(text: str) -> float:
    with contextlib.suppress(ValueError):
        if 0 < float(text) < 1e9:
            return float(text)
    raise argparse.ArgumentTypeError(f"must be a positive number of gigabytes, not '{text}'")


def _bits(text: str) -> float:
    with contextlib.suppress(ValueError):
        if 0 < float(text) <= 32:
            return float(text)
    raise argparse.ArgumentTypeError(
        f"must be a number of bits up to 32, such as 4.5, not '{text}'"
    )


def _encoding(name: str) -> str:
    try:
        io.TextIOWrapper(io.BytesIO(), name)
    except (LookupError, ValueError):
        raise argparse.ArgumentTypeError(
            f"must be a text encoding, such as utf-8, utf-16 or cp1252, not '{name}'"
        ) from None
    return name


def _claim_pattern(word: str) -> Claim:
    if "/" in word or Path(word).is_dir():
        return Claim.NONE
    return Claim.FIRM if set(word) & set("*?[") else Claim.WEAK


def _claim_file(word: str) -> Claim:
    path = Path(word)
    is_text = path.exists() or path.suffix in (".txt", ".json", ".jsonl")
    return Claim.FIRM if is_text and not path.is_dir() else Claim.NONE


def _claim_format(word: str) -> Claim:
    if re.split("[:,]", word.lower())[0] in _format_names():
        return Claim.FIRM
    return Claim.NONE if "/" in word or Path(word).is_dir() else Claim.WEAK


def _format_names() -> list[str]:
    return [each.name for each in _core.formats()]


def _override(text: str) -> tuple[str, str]:
    pattern, _, format = text.rpartition("=")
    if not pattern or not format:
        raise argparse.ArgumentTypeError(f"must be PATTERN=FORMAT, not '{text}'")
    return pattern, format


def _generate(arguments: argparse.Namespace) -> None:
    importlib.import_module("packmul._cli.generate").run(arguments)


def _chat(arguments: argparse.Namespace) -> None:
    importlib.import_module("packmul._cli.chat").run(arguments)


def _serve(arguments: argparse.Namespace) -> None:
    _extras.load("packmul._cli.serve", needs="serve", purpose="serve").run(arguments)


def _evaluate(arguments: argparse.Namespace) -> None:
    _extras.load("packmul._cli.evaluate", needs="transformers", purpose="eval").run(arguments)


def _parser() -> argparse.ArgumentParser:
    parser = Parser(prog="packmul", description=packmul.__doc__)
    parser.add_argument("--version", action=_Version, nargs=0, help="show the version and exit")
    commands = parser.add_subparsers(required=True, metavar="COMMAND")
    formats = f"Formats: {', '.join(_format_names())}."
    source = "a folder, a GGUF file, or a name on the Hugging Face Hub, such as repo:Q4_K_M"

    def command(name: str, run: object, summary: str) -> Parser:
        epilog = None if name == "inspect" else formats
        sub = commands.add_parser(name, help=summary, description=summary, epilog=epilog)
        sub.set_defaults(run=run)
        sub.add_argument("--threads", type=_positive, metavar="N", help="default: every core")
        return sub

    def reading(name: str, run: object, summary: str, several: bool = False) -> Parser:
        sub = command(name, run, summary)
        sub.add_positional("models" if several else "model", "MODEL", source, several)
        sub.add_argument("--revision", metavar="REV", help="a branch, tag or commit on the Hub")
        return sub

    def add_encoding(sub: Parser, of: str) -> None:
        sub.add_argument(
            "--encoding", type=_encoding, metavar="NAME", help=f"of {of}; default: detected"
        )

    def writing(name: str, run: object, summary: str) -> Parser:
        sub = reading(name, run, summary)
        sub.add_positional("out", "OUT", "the folder to write, or for gguf the file")
        sub.add_argument(
            "--format", help="or for gguf a mix such as q4_k_m; default: affine4, or the layout's"
        )
        sub.add_argument("--group-size", type=int, metavar="N", help="-1 for whole rows")
        sub.add_argument("--method", help="search, or a tool whose rounding rule to follow")
        sub.add_argument("--double-quant", action="store_true", help="8-bit scales for nf4 and fp4")
        sub.add_argument("--overwrite", action="store_true", help="replace a model that is in OUT")
        sub.add_argument("--verbose", action="store_true", help="list tensors one by one")
        return sub

    sub = writing("quantize", rewrite.quantize, "Quantize a float model.")
    packing = [layout for layout in TARGETS if layout != "float"]
    sub.add_argument("--layout", type=str.lower, choices=packing, default="packmul")
    sub.add_argument(
        "--scale-rule", metavar="RULE", help="for MX formats: floor, ceil, even, rceil"
    )
    sub.add_argument(
        "--embedding-format",
        metavar="FORMAT",
        help="for embeddings and the output head, or 'float'; default: affine8, or the layout's",
    )
    sub.add_greedy(
        "--skip",
        _claim_pattern,
        nargs="+",
        default=[],
        metavar="PATTERN",
        help="leave the modules that match this glob in float",
    )
    sub.add_argument(
        "--override",
        action="append",
        type=_override,
        default=[],
        metavar="PATTERN=FORMAT",
        help="give the modules that match this glob another format",
    )
    sub.add_greedy(
        "--calibrate",
        _claim_file,
        nargs="?",
        metavar="TEXT_FILE",
        help="round to suit each layer's inputs on this text, or on text that the model samples",
    )
    add_encoding(sub, "TEXT_FILE")
    sub.add_argument(
        "--calibration-tokens",
        type=_tokens,
        metavar="N",
        help=f"of text, and of samples; default: {CALIBRATION_TOKENS}, or twice with no text",
    )
    sub.add_argument(
        "--effort",
        type=str.lower,
        choices=["normal", "high"],
        help="for --calibrate; high also weighs errors by their effect on the predictions",
    )
    sub.add_argument(
        "--bits",
        type=_bits,
        metavar="B",
        help="choose each layer's format, so that the whole file has B bits a weight",
    )
    sub.add_argument("--device", help="to run the model on: cpu, cuda, cuda:N or mps; default: cpu")

    sub = writing("convert", rewrite.convert, "Move a quantized model to another layout.")
    sub.add_argument("--layout", type=str.lower, choices=list(TARGETS), required=True)
    sub.add_argument(
        "--requantize",
        action="store_true",
        help="round again, to --format, the weights that the layout can't hold as they are",
    )

    def running(name: str, run: object, summary: str) -> Parser:
        sub = reading(name, run, summary)
        sub.add_argument(
            "--format", help="for a float model, quantized as it loads; default: affine4"
        )
        sub.add_argument("--precision", choices=["fast", "exact"])
        sub.add_argument("--adapter", metavar="FOLDER", help="a PEFT LoRA to apply")
        sub.add_argument(
            "--draft", metavar="MODEL", help="a smaller model, to guess the next tokens"
        )
        if name != "generate":
            sub.add_argument("--context", type=_tokens, metavar="N", help="default: the model's")
        return sub

    def add_answering(sub: Parser) -> None:
        sub.add_argument("--system", metavar="TEXT", help="a system message, for a chat model")
        sub.add_argument("--max-new-tokens", type=_positive, metavar="N")
        sub.add_argument("--temperature", type=float, help="0 takes the likeliest token")
        sub.add_argument(
            "--top-k", type=int, metavar="K", help="sample from the K likeliest tokens"
        )
        sub.add_argument(
            "--top-p", type=float, metavar="P", help="sample from the likeliest share P"
        )
        sub.add_argument(
            "--stop", action="append", metavar="TEXT", help="end before this; repeatable"
        )
        sub.add_argument("--seed", type=int, help="for sampling")
        sub.add_argument("--quiet", action="store_true", help="print the text alone")

    sub = running("generate", _generate, "Generate text.")
    sub.add_argument("--prompt", required=True, metavar="TEXT", help="or - to read it from stdin")
    add_encoding(sub, "stdin")
    sub.add_argument("--raw", action="store_true", help="do not apply the chat template")
    sub.add_argument("--device", default="cpu", help="cpu, cuda, cuda:N or mps; default: cpu")
    add_answering(sub)
    sub.set_defaults(max_new_tokens=128, temperature=0)

    add_answering(running("chat", _chat, "Chat with a model."))

    sub = running("serve", _serve, "Serve a model over OpenAI's API.")
    sub.add_argument("--host", default="127.0.0.1", help="default: %(default)s")
    sub.add_argument("--port", type=_count, default=8000, help="0 picks a free one; default: 8000")
    sub.add_argument("--api-key", metavar="KEY", help="default: $PACKMUL_API_KEY, or none")
    for flag, kind, default, metavar, help in (
        ("--parallel", functools.partial(_count, least=1), 32, "N", "completions that run at once"),
        ("--queue", _count, 128, "N", "completions that may wait"),
        ("--cache-memory", _gigabytes, 4, "GB", "for all keys and values"),
    ):
        sub.add_argument(
            flag, type=kind, default=default, metavar=metavar, help=f"{help}; default: {default}"
        )

    summary = "Measure how close quantized models are to the float one."
    sub = reading("eval", _evaluate, summary, several=True)
    sub.add_argument("--reference", metavar="FLOAT_MODEL", help="default, with --format: MODEL")
    sub.add_greedy(
        "--format",
        _claim_format,
        nargs="+",
        default=[],
        metavar="FORMAT[:METHOD]",
        help="also quantize the reference to each of these, as `quantize` would",
    )
    sub.add_argument("--group-size", type=int, metavar="N", help="for --format")
    sub.add_argument("--text", type=Path, metavar="FILE", help="default: the reference samples one")
    add_encoding(sub, "--text")
    sub.add_argument(
        "--max-tokens", type=_tokens, metavar="N", help="default: all of --text, or 4096 sampled"
    )
    sub.add_argument("--dtype", choices=FLOAT_NAMES, default="float32", help="to run the models in")
    sub.add_argument("--precision", choices=["fast", "exact"], default="exact")
    sub.add_argument("--json", action="store_true")
    sub.add_argument("--plot", type=Path, metavar="FILE", help="draw quality against size")

    sub = reading("inspect", inspect.run, "List a model's tensors, formats and sizes.")
    sub.add_argument("--json", action="store_true")

    sub = command("selftest", selftest.run, "Check and time every back end on this machine.")
    sub.add_argument("--format", nargs="+", help="or 'all'; default: affine4 nf4 mxfp4")
    return parser


def _as_note(message: object, *_: object, **__: object) -> str:
    return f"packmul: {printable(with_real_names(str(message)))}\n"


def main(argv: Sequence[str] | None = None) -> int:
    arguments = _parser().parse_args(argv)
    # As an exception, a polite kill also removes a half-written output.
    previous = signal.signal(signal.SIGTERM, signal.default_int_handler)
    if not sys.stderr.isatty():
        os.environ.setdefault("HF_HUB_DISABLE_PROGRESS_BARS", "1")
    try:
        warnings.formatwarning = _as_note
        if arguments.threads:
            packmul.set_num_threads(arguments.threads)
        arguments.run(arguments)
    except BrokenPipeError:  # such as `| head`
        sys.stdout = None
        return 1
    except KeyboardInterrupt as interruption:
        note("; ".join(["interrupted", *map(str, interruption.args)]))
        return 130
    except SystemExit:
        raise
    except BaseException as error:  # a panic in the tokenizers is not an `Exception`
        models = vars(arguments).get("models") or [vars(arguments).get("model", "this machine")]
        note(describe(error, ", ".join(models)))
        return 1
    finally:
        signal.signal(signal.SIGTERM, previous)
    return 0
