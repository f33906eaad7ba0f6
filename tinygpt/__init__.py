"""Train a GPT on your own text, on the machine you have, and get a normal Hugging Face model.

Each CLI command is a function with the same options. torch is imported lazily, on the first call.
"""

from tinygpt.commands.attention import attention
from tinygpt.commands.chat import chat
from tinygpt.commands.check import check
from tinygpt.commands.demo import demo
from tinygpt.commands.eval import eval
from tinygpt.commands.export import export
from tinygpt.commands.generate import generate
from tinygpt.commands.load import load, optimize
from tinygpt.commands.play import play
from tinygpt.commands.push import push
from tinygpt.commands.train import train
from tinygpt.errors import Interrupted, TinyGPTError

__all__ = [
    "Interrupted",
    "TinyGPTError",
    "attention",
    "chat",
    "check",
    "demo",
    "eval",
    "export",
    "generate",
    "load",
    "optimize",
    "play",
    "push",
    "train",
]
