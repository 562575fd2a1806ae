"""Kernel families: each one's knobs, rules, build and launch."""
