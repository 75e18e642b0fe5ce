-- What supervisors share. Here a wave's name starts with its repo's, and leases go by the view `clock`.

CREATE TABLE waves (
    wave TEXT PRIMARY KEY,
    -- Raised first by every change of claims or of the line, which puts those changes in one order.
    version BIGINT NOT NULL
);

-- A row for each run. While its lease is not revoked, its number is the fence for all that it holds.
CREATE TABLE members (
    run BIGINT PRIMARY KEY,
    wave TEXT NOT NULL,
    -- Members of one round have one budget.
    round TEXT NOT NULL,
    machine TEXT NOT NULL,
    checkout TEXT NOT NULL,
    state TEXT NOT NULL,
    -- 0 once it is revoked.
    lease_until BIGINT NOT NULL,
    seen_at BIGINT NOT NULL,
    -- Its place in the line for the wave's branch.
    ticket BIGINT,
    -- The commit that it last set out to move that branch from.
    pushing_from TEXT,
    spent BIGINT NOT NULL DEFAULT 0,
    running BIGINT NOT NULL DEFAULT 0,
    reserved BIGINT NOT NULL DEFAULT 0,
    items BIGINT NOT NULL DEFAULT 0,
    jobs BIGINT NOT NULL DEFAULT 0
);
CREATE INDEX members_by_round ON members (wave, round);
CREATE INDEX members_by_state ON members (wave, state);

CREATE TABLE claims (
    wave TEXT NOT NULL,
    item_key TEXT NOT NULL,
    holder BIGINT,
    -- The machine of its holder, or of its last.
    machine TEXT NOT NULL,
    standing TEXT NOT NULL,
    -- The wave's when it last changed, and the member that changed it, or else 0.
    version BIGINT NOT NULL,
    writer BIGINT NOT NULL,
    PRIMARY KEY (wave, item_key)
);
CREATE INDEX claims_by_version ON claims (wave, version);
