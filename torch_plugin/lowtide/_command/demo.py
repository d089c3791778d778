"""Train three small models under PyTorch's allocators and Lowtide, and compare their memory."""

import argparse


def run(arguments: argparse.Namespace) -> int:
    from lowtide import _demo

    return _demo.main(arguments.passed_on)
