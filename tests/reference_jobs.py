"""The jobs whose logits scripts/reference.py records from transformers."""

TICKET = {
    "state": "We were billed twice for March, and the export button has only shown a spinner since Monday.",
    "questions": {
        "refund": {"type": "noul", "instructions": "Is the customer asking about a refund?"},
        "team": {
            "type": "choice",
            "instructions": "Who should take it?",
            "criteria": {"billing": "Charges", "technical_support": None, "technical_sales": None},
        },
        "urgency": {
            "type": "score",
            "instructions": "How urgent is it?",
            "criteria": ["low", "medium", "very high"],
        },
    },
}

JOBS = {
    "ticket": TICKET,
    "thirty options": {
        "state": {"order": 17, "note": "Put it in bin 23."},
        "questions": {
            "bin": {
                "type": "choice",
                "instructions": "Which bin?",
                "criteria": [f"bin {n}" for n in range(30)],
            },
            "named": {"type": "noul", "instructions": "Is a bin named?"},
        },
    },
    "long state": {
        "state": " ".join(f"On day {day} parcel {day * 37 % 101} was late." for day in range(70)),
        "questions": {
            "late": {"type": "noul", "instructions": "Was a parcel late?"},
            "lost": {"type": "noul", "instructions": "Was a parcel lost?"},
        },
    },
    "many questions": {
        "state": "Rooms 3, 14 and 15 are free.",
        "questions": {f"r{n}": {"type": "noul", "instructions": f"Is {n} free?"} for n in range(35)},
    },
}

# A row per question of "many questions" would take a pretrained model minutes, and show nothing new.
PRETRAINED_JOBS = {name: job for name, job in JOBS.items() if name != "many questions"}
