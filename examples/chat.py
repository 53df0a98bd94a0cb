"""Chat with a Llama in the terminal.

    pip install ".[chat]"
    python -m examples.chat
    echo "Why is the sea salty?" | python -m examples.chat --weights int8 --temperature 0

Each line is one message. /new starts another conversation, and Ctrl-D or Ctrl-C ends the program.
The tokenizer and the chat template come from transformers, which needs no PyTorch for them.
"""

import argparse
import os
import re
import signal
import sys
import time
import warnings

import jax
import jinja2

from pytreenet import nn
from pytreenet.models import Llama

# A terminal obeys these characters. They are all of the control codes except tab and new line.
CONTROL_CODES = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f]")


def harmless(text):
    """The text with each control code spelt out."""
    return CONTROL_CODES.sub(lambda match: repr(match[0])[1:-1], text)


def note(text):
    """Tell the user something that is no part of a reply."""
    print(f"[{text}]", file=sys.stderr, flush=True)


class Reply:
    """Prints a reply while its tokens arrive."""

    def __init__(self, tokenizer, end_tokens):
        self.tokenizer, self.end_tokens = tokenizer, end_tokens
        self.tokens, self.text, self.has_ended = [], "", False

    def add(self, token):
        if token in self.end_tokens:
            self.has_ended = True
            return
        self.tokens.append(token)
        text = self.tokenizer.decode(
            self.tokens, skip_special_tokens=True, clean_up_tokenization_spaces=False
        )
        # A character may take several tokens, and decodes as U+FFFD until it has them all.
        new = text.rstrip("\N{REPLACEMENT CHARACTER}")[len(self.text) :]
        self.text += new
        print(harmless(new), end="", flush=True)


class Chat:
    """One conversation: its messages, and the cache of what the model has read of them."""

    def __init__(self, model, tokenizer, options):
        self.model, self.tokenizer, self.options = model, tokenizer, options
        self.messages = [{"role": "system", "content": options.system}] if options.system else []
        self.cache = None
        # Llama 3's template starts with the date, which must not change under the cache.
        self.date = time.strftime("%d %b %Y")
        own = model.eos_token_id
        ends = [*(own if isinstance(own, tuple) else [own]), tokenizer.eos_token_id]
        self.end_tokens = [token for token in ends if token is not None]

    def answer(self, message, rng):
        """Print the reply to a message, and add both to the conversation."""
        messages = [*self.messages, {"role": "user", "content": message}]
        ids = self.tokenizer.apply_chat_template(
            messages, add_generation_prompt=True, return_dict=True, date_string=self.date
        )["input_ids"]
        context, options = self.model.max_position_embeddings, self.options
        room = context - len(ids)
        if room < 1:
            note(
                f"The context of {context} tokens is full: this message would make {len(ids)}. "
                "Send a shorter one, or type /new to start again."
            )
            return

        reply = Reply(self.tokenizer, self.end_tokens)
        # The ids are the whole conversation, of which the model reads only what its cache lacks.
        _, self.cache = self.model.generate(
            ids,
            min(options.max_new_tokens, room),
            temperature=options.temperature,
            top_k=options.top_k,
            top_p=options.top_p,
            repetition_penalty=options.repetition_penalty,
            rng=rng,
            eos_token_id=self.end_tokens,
            on_token=reply.add,
            cache=self.cache,
            return_cache=True,
        )
        print(flush=True)
        self.messages = [*messages, {"role": "assistant", "content": reply.text}]
        if not reply.has_ended and room <= options.max_new_tokens:
            note(f"The context of {context} tokens is full. Type /new to start again.")
        elif not reply.has_ended:
            note(f"The reply was cut at --max-new-tokens {options.max_new_tokens}.")


def load(source, weights):
    """The model and its tokenizer."""
    # Without PyTorch, transformers would announce on import that it cannot run models.
    os.environ.setdefault("TRANSFORMERS_NO_ADVISORY_WARNINGS", "1")
    import transformers

    # Some templates rewrite earlier turns. The cache then serves less, and the reply is the same.
    warnings.filterwarnings("ignore", "Prompt 0 starts with only")
    model = Llama.from_pretrained(source, dtype="float32" if weights == "int8" else weights)
    tokenizer = transformers.AutoTokenizer.from_pretrained(source, trust_remote_code=False)
    if not tokenizer.chat_template:
        raise ValueError(f"{source} has no chat template. Choose a model that was tuned to chat.")
    return nn.utils.quantize(model) if weights == "int8" else model, tokenizer


def user_messages():
    """Each line that is not blank, until the input ends. Only a terminal gets a prompt."""
    while True:
        if sys.stdin.isatty():
            print("> ", end="", file=sys.stderr, flush=True)
        line = sys.stdin.readline()
        if not line:
            return
        if line.strip():
            yield line.strip()


def converse(options):
    model, tokenizer = load(options.model, options.weights)
    if sys.stdin.isatty():
        note("The first replies wait for the compiler. /new starts again, and Ctrl-D quits.")
    chat, key = Chat(model, tokenizer, options), jax.random.key(options.seed)
    for turn, message in enumerate(user_messages()):
        if message == "/new":
            chat = Chat(model, tokenizer, options)
        else:
            chat.answer(message, jax.random.fold_in(key, turn))


def parse(arguments):
    parser = argparse.ArgumentParser(
        "python -m examples.chat",
        description=__doc__.splitlines()[0],
        formatter_class=argparse.ArgumentDefaultsHelpFormatter,
    )
    add = parser.add_argument
    add("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct", help="a Hub name or a folder")
    add("--weights", choices=["float32", "bfloat16", "int8"], default="float32", help="their type")
    add("--system", help="a system message in place of the template's own")
    add("--max-new-tokens", type=int, default=512, help="the longest reply")
    add("--temperature", type=float, default=0.3, help="0 always takes the likeliest token")
    add("--top-k", type=int, help="draw from only so many tokens")
    add("--top-p", type=float, default=0.9, help="draw from the fewest tokens with this chance")
    add("--repetition-penalty", type=float, help="above 1, makes earlier tokens less likely")
    add("--seed", type=int, default=0, help="the same seed gives the same replies")
    return parser.parse_args(arguments)


def main(arguments=None):
    options = parse(arguments)
    for stream in (sys.stdin, sys.stdout):
        stream.reconfigure(errors="replace")
    # Ctrl-C ends the process at once. Python's own way of ending can crash while XLA compiles.
    signal.signal(signal.SIGINT, signal.SIG_DFL)
    try:
        converse(options)
    except (OSError, ValueError, NotImplementedError, jinja2.TemplateError) as error:
        sys.exit(harmless(str(error)))
    if sys.stdin.isatty():
        print(file=sys.stderr)  # The shell's prompt gets a line of its own.


if __name__ == "__main__":
    main()
