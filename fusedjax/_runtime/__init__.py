"""The card, the choice of implementation, the launcher and the interpreter."""
