"""Rewriting graphs: the contract of a pass, its driver, and the rules that several targets share."""
