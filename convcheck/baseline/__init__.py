"""Baselines: a suite's stored reference, and the range of each of its signals that rounding explains.

That range is called a band. It comes from twins, which are reruns of the reference with the rounding error of fp16 or
bf16 added. Start with model.py for the data and bands.py for the rule. comparison.py scores a run against its bands,
build.py makes a baseline from traces, and store.py reads and writes its file.
"""
