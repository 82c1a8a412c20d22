"""Words after which a period need not end a sentence, for the Python and the SavedModel sentence splitters.

A model does not record its source language, so each list covers several languages. An entry must not be a common word
in another one.
"""
# ruff: noqa: SIM905

# Abbreviations that precede a name, a noun or a number, and never end a sentence.
NONFINAL_ABBREVIATIONS = """
    Mr Mrs Ms Messrs Dr Drs Prof Rev Hon Gen Col Maj Capt Cpt Lt Sgt Gov Sen Rep Pres Mt Ft vs cf approx
    Hr Hrn Fr Frl Dipl Ing Nr bzw ca vgl Vgl ggf inkl exkl zzgl bzgl bspw evtl sog geb
    Mme Mlle MM Ste Sra Srta Dra Ud Uds Avda Sig Dott dhr Dhr mevr Mevr bijv ul np tzw tzv např eks
    ул им проф тов см
""".split()
# Abbreviations that end a sentence only before one of `SENTENCE_STARTERS`. So does a single letter.
AMBIGUOUS_ABBREVIATIONS = """
    St Jr Sr Inc Ltd Co Corp Bros Ave Av Blvd Rd Dept Univ Ph etc al usw Str Mio Mrd Jh
    Jan Feb Aug Sep Sept Oct Okt Nov Dec Dez
""".split()
# Abbreviations only before a digit.
NUMBER_PREFIXES = "No no Nos Fig fig Figs Eq Vol vol Ch Sec Art Abs Abb Kap Bd pp Tel Mar Apr Jun Jul".split()

# German writes an ordinal number with a period. It follows one of these words, or precedes a month.
ORDINAL_DETERMINERS = [
    *"am im ins vom zum zur beim der die das den dem des".split(),
    *(
        stem + ending
        for stem in ("ein", "mein", "dein", "sein", "ihr", "unser", "jed")
        for ending in ("", "e", "em", "en", "er", "es")
    ),
]
MONTHS = "Januar Februar März April Mai Juni Juli August September Oktober November Dezember".split()

SENTENCE_STARTERS = """
    A An The This That These Those There Here He She It They We You I His Her Its Their Our My But And However Then
    In On At As If When While After What Who Why How One Two Three Some Many Several People
    Der Die Das Ein Eine Er Sie Es Wir Ich Aber Dann Im Zwei Drei Le La Les Un Une Il Elle Ils Nous Je El Los Las Una
    Он Она Они Мы Я Это Но В На
""".split()
