"""English messages that ask for an image, and ones that do not. `{}` stands for what they are about."""

from collections.abc import Sequence

import numpy as np

from diptych.data.text.tidying import tidy
from diptych.files import digest

WORDS, IMAGE, ANOTHER_IMAGE = range(3)  # The last is of something that went before.
_FOR_WORDS = """What is {}?|Is there {} in this picture?|Is this {}?|Describe {}|Tell me about {}|Can you see {}?
Does the image show {}?|Where is {}?|What colour is {}?|Write a poem about {}|Write a caption for {}|I saw {} today
Is this a photo of {}?|What do you know about {}?|Why is {} here?|Explain {} to me|I like {}|{}|This is {}
How big is {}?|Do you like {}?|Translate this: {}|My picture shows {}|Give me a name for {}|Find words for {}
What is this?|What is in this image?|Describe this image|Describe it in detail|What is happening here?|Who is that?
How many people are there?|What colour is it?|What is on the table?|Where was this photo taken?|Is it raining?
What does this picture show?|What are they doing?|Read the text in this image|What does the sign say?|Hello|Hi there
Thanks!|Thank you, that is great|Who are you?|What can you do?|Tell me a joke|Tell me more|Why?|Are you sure?|Yes|No
What is the capital of France?|What is two plus two?|Show me how to boil an egg|Show me the steps to solve this
Find the mistake in this sentence|Summarise that|Compare these two images|Which one is bigger?|Caption this photo
Count the objects|List everything that you see|Can you help me?|Write a story about it|Is this picture sharp?
What is the difference between them?|How old is he?|What kind of animal is it?|Can you describe the photo?
Give me another sentence|Say that again|And the other one?|What is behind it?|Look at this|What do you see?"""
_FOR_AN_IMAGE = """Show me {}|Show me a picture of {}|Show {}|Please show me {}|Can you show me {}?|Now show me {}
Find {}|Find me a photo of {}|Find an image of {}|Could you find a picture of {}?|Search for {}|Look for {}
I want to see {}|I'd like to see {}|Let me see {}|Can I see {}?|Do you have a photo of {}?|Any pictures of {}?
A picture of {}, please|Give me an image of {}|Send me a photo of {}|Get me a picture with {}|Display {}|Draw {}
Draw me {}|Paint {}|Generate an image of {}|Create a picture of {}|Make an illustration of {}|I need a photo of {}"""
_FOR_ANOTHER = """Show me another|Show me another one|Another one, please|One more|Show me more|More like this
Show me something like this|Show me a similar image|Find similar photos|Find another picture like it|Show me that
Do you have another photo of it?|Can you find one like this?|Any other pictures of them?|Show me one|Show it to me
A different picture, please|Show me this in the snow|Show me the same at night|Find this one on a beach|Draw it
Show me one of those in red|Draw this as a painting|Can I see a picture of that?|Find me more of these
Generate something similar|Now show it with {}|Show me this next to {}|Find one like that, but with {}"""
_SUBJECTS = """a dog|a cat|a red car|the sea|flowers|a mountain at sunset|two children|a pizza|an old house|birds
a chair|a smiling face|a bicycle|snow|the city at night|a horse|a cup of coffee|people dancing|a boat|trees"""
_FILLINGS = 4  # of each message that is about something
_WORDS_OF_A_SUBJECT = 2, 9
_REQUESTED_ONE_IN = 4


def _listed(messages: str) -> list[str]:
    return messages.replace("\n", "|").split("|")


def sometimes_requested(caption: str) -> str:
    """So that the heads learn to pass over a request's own words. The choice depends on the caption alone."""
    number, rest = divmod(int(digest(caption), 16), _REQUESTED_ONE_IN)
    requests = _listed(_FOR_AN_IMAGE)
    return caption if rest else requests[number % len(requests)].format(_as_subject(caption))


def labelled_messages(captions: Sequence[str]) -> list[tuple[str, int]]:
    """With their intents. They are about common things, and about the beginnings of these captions."""
    random = np.random.default_rng(0)
    subjects = _listed(_SUBJECTS)
    messages = {}
    for intent, patterns in ((WORDS, _FOR_WORDS), (IMAGE, _FOR_AN_IMAGE), (ANOTHER_IMAGE, _FOR_ANOTHER)):
        for pattern in _listed(patterns):
            for filling in range(_FILLINGS if "{}" in pattern else 2):
                words = _as_subject(captions[int(random.integers(len(captions)))]).split()
                subject = " ".join(words[: random.integers(*_WORDS_OF_A_SUBJECT)])
                text = pattern.format(subject if filling >= _FILLINGS // 2 else random.choice(subjects))
                # People type without capitals and marks, or with them.
                is_careless = filling % 2
                stop = "" if text.endswith(("?", "!")) else "."
                messages[text.lower().rstrip("?") if is_careless else text + stop] = intent
    return list(messages.items())


def _as_subject(caption: str) -> str:
    text = tidy(caption).rstrip(".")
    return text[:1].lower() + text[1:]
