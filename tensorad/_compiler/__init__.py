"""The compiler: records a whole step, optimises its tape, and replays it under guards.

function -> recorder -> passes -> schedule -> placement -> executor, bound to tensors by `plan`.
"""
