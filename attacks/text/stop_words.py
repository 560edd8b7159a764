"""English function words, which are neither substituted nor used as substitutes."""

_WORDS_BY_PART_OF_SPEECH = {
    "determiners": "a an the this that these those some any each every either neither no all both few many much more "
    "most other others another such same own several",
    "pronouns": "i me my mine myself we us our ours ourselves you your yours yourself he him his himself she her hers "
    "herself it its itself they them their theirs themselves one someone something anyone anything everyone "
    "everything nothing nobody none who whom whose which what",
    "prepositions": "about above across after against along among around as at before behind below beside besides "
    "between beyond by down during for from in into next of off on onto out over per through throughout to toward "
    "towards under until up upon via with within without",
    "conjunctions": "and or but nor so yet if because although though while whereas whether than unless "
    "when where why how",
    "auxiliaries": "am is are was were be been being has have had having do does did can cannot could may might must "
    "shall should will would it's that's there's he's she's they're isn't aren't don't doesn't can't won't",
    "adverbs": "not also too very just only then there here now again even ever never already almost however",
}

STOP_WORDS = frozenset(word for words in _WORDS_BY_PART_OF_SPEECH.values() for word in words.split())
