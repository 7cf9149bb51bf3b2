"""The views of `tdtools diff --sweep`. Its page is in html/, and shares words.py with the text."""
