"""Images. Pillow decodes one, and transformers resizes it and runs the vision tower. We place the result.

A *tower* is a small transformer that turns pixels into *rows*: one embedding for each of the image's tokens.
In a prompt those tokens are all the same *placeholder* token, and the rows replace its embedding.
"""
