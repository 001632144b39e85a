"""Chats for supervised fine-tuning: from users' files to packed samples with a loss on answers.

record -> formats.py -> messages -> template.py -> text -> masks.py -> tokens and their mask
-> tokenized.py (cached) -> packing.py -> dataset.py -> samples of --seq-length tokens
"""
