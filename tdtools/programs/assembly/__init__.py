"""Programs as text: the disassembler and the assembler."""
