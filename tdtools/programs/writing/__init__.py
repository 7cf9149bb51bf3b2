"""Writes a program, and checks what it wrote. Every command that makes a program ends here."""
