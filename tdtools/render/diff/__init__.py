"""The views of `tdtools diff`. Its page is in html/, and shares words.py with the text."""
