-- Times are milliseconds since 1970. Columns are only BIGINT and TEXT, which every database has.

CREATE TABLE runs (
    id BIGINT PRIMARY KEY,
    wave TEXT NOT NULL,
    started_at BIGINT NOT NULL,
    -- The supervisor's process id.
    pid BIGINT NOT NULL,
    -- Digests by which its secrets are found in logs and patches.
    prints TEXT NOT NULL
);

CREATE TABLE journal (
    run BIGINT NOT NULL,
    place BIGINT NOT NULL,
    at BIGINT NOT NULL,
    kind TEXT NOT NULL,
    -- The id of the item that it is about, in lower case.
    item TEXT,
    entry TEXT NOT NULL,
    PRIMARY KEY (run, place)
);
CREATE INDEX journal_by_item ON journal (item, run, place);

-- What the core last said of each wave. Page 0 is the overview. The others hold its items, one a line.
CREATE TABLE outlooks (
    wave TEXT NOT NULL,
    page BIGINT NOT NULL,
    -- The page's ids in lower case, each between line breaks.
    ids TEXT NOT NULL,
    run BIGINT NOT NULL,
    at BIGINT NOT NULL,
    content TEXT NOT NULL,
    PRIMARY KEY (wave, page)
);

-- The rest is written in the journal's transactions, so that opening a wave need not replay it.

CREATE TABLE jobs (
    id BIGINT PRIMARY KEY,
    wave TEXT NOT NULL,
    item_key TEXT NOT NULL,
    item TEXT NOT NULL,
    step TEXT NOT NULL,
    pick TEXT NOT NULL,
    started_at BIGINT NOT NULL,
    ended_at BIGINT,
    -- What the budget counted. It is NULL if no agent ran.
    tokens BIGINT,
    -- For a build, once that is known: 1 if its work was accepted, and 0 if it failed.
    accepted BIGINT,
    judged_at BIGINT,
    -- The run that started it, and the last that adopted it or else the same.
    first_run BIGINT NOT NULL,
    run BIGINT NOT NULL,
    title TEXT NOT NULL,
    attempt BIGINT NOT NULL,
    launch TEXT,
    -- What its vendor said that it used, in tokens and in millionths of a dollar.
    reported BIGINT,
    cost BIGINT
);
CREATE INDEX spend_by_run ON jobs (run, tokens, reported, cost);
CREATE INDEX jobs_by_item ON jobs (item, id);
CREATE INDEX jobs_by_end ON jobs (ended_at);
CREATE INDEX open_jobs ON jobs (id) WHERE ended_at IS NULL;

CREATE TABLE items (
    wave TEXT NOT NULL,
    item_key TEXT NOT NULL,
    standing TEXT NOT NULL DEFAULT '{}',
    holder TEXT,
    -- Set when it lands or is parked, with what it cost.
    finished_at BIGINT,
    tokens BIGINT,
    PRIMARY KEY (wave, item_key)
);
CREATE INDEX finished_items ON items (finished_at);

-- Small things by kind: each wave's base, the trees that passed verify, the workspaces in use.
CREATE TABLE facts (
    kind TEXT NOT NULL,
    name TEXT NOT NULL,
    value TEXT NOT NULL,
    at BIGINT NOT NULL,
    PRIMARY KEY (kind, name)
);
