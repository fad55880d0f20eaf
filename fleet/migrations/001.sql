-- Each column named `sealed` is encrypted and authenticated under the fleet key.

CREATE TABLE fleet (
    is_only boolean PRIMARY KEY DEFAULT true CHECK (is_only),
    salt bytea NOT NULL,
    -- Shows whether a gateway has the right key.
    proof bytea NOT NULL,
    sealed_pairing_key bytea,
    tidied timestamptz NOT NULL DEFAULT now()
);

CREATE TABLE gateways (
    name text PRIMARY KEY,
    -- Random for each time that it joins. Null once it has stopped, or has been given up.
    session bigint,
    seen timestamptz NOT NULL DEFAULT now(),
    grace interval NOT NULL,
    keep interval NOT NULL
);
CREATE INDEX ON gateways (name) WHERE session IS NOT NULL;

-- What one gateway asks of another. One that never expires must not be missed.
CREATE TABLE orders (
    id bigint GENERATED ALWAYS AS IDENTITY PRIMARY KEY,
    gateway text NOT NULL,
    expires timestamptz,
    sealed bytea NOT NULL,
    sealed_reply bytea
);
CREATE INDEX ON orders (gateway) WHERE sealed_reply IS NULL;

CREATE TABLE tokens (name text PRIMARY KEY, sealed bytea NOT NULL);

CREATE TABLE invitations (
    id text PRIMARY KEY,
    issuer text,
    uses_left bigint CHECK (uses_left >= 0),
    expires timestamptz,
    sealed bytea NOT NULL
);
CREATE INDEX ON invitations (issuer) WHERE issuer IS NOT NULL;

-- Requests to join.
CREATE TABLE joins (
    key text PRIMARY KEY,
    name text NOT NULL,
    expires timestamptz NOT NULL,
    sealed bytea NOT NULL
);

CREATE TABLE machines (
    name text COLLATE "C" PRIMARY KEY,
    key text NOT NULL UNIQUE,
    is_revoked boolean NOT NULL,
    is_ephemeral boolean NOT NULL,
    revision bigint NOT NULL DEFAULT 1,
    -- Null from when a gateway takes it up until one lets it go.
    left_at timestamptz DEFAULT now(),
    labels jsonb NOT NULL,
    -- How it is listed while no gateway serves it.
    summary text NOT NULL,
    sealed bytea NOT NULL
);
CREATE INDEX ON machines (left_at) WHERE is_ephemeral AND left_at IS NOT NULL;

-- Which gateways have a machine open, and so must hear of a change to it.
CREATE TABLE holds (
    machine text COLLATE "C" REFERENCES machines ON DELETE CASCADE,
    gateway text,
    ticket bigint NOT NULL,
    PRIMARY KEY (machine, gateway)
);
CREATE INDEX ON holds (gateway);

-- The owner's answers that still stand for a machine.
CREATE TABLE answers (
    machine text COLLATE "C" REFERENCES machines ON DELETE CASCADE,
    topic text,
    is_once boolean,
    expires timestamptz,
    sealed bytea NOT NULL,
    PRIMARY KEY (machine, topic, is_once)
);

-- What has been spent of each shared limit.
CREATE TABLE counts (
    key text PRIMARY KEY,
    machine text COLLATE "C" REFERENCES machines ON DELETE CASCADE,
    value text NOT NULL
);
CREATE INDEX ON counts (machine) WHERE machine IS NOT NULL;

-- What each gateway last said of its cells, and of the machines that it holds.
CREATE TABLE cells (
    name text COLLATE "C",
    gateway text,
    is_machine boolean NOT NULL,
    labels jsonb NOT NULL,
    status text NOT NULL,
    PRIMARY KEY (name, gateway)
) WITH (fillfactor = 70);
CREATE INDEX ON cells (gateway);

CREATE TABLE questions (
    name text COLLATE "C",
    gateway text,
    sealed bytea NOT NULL,
    PRIMARY KEY (name, gateway),
    FOREIGN KEY (name, gateway) REFERENCES cells ON DELETE CASCADE
);

-- How far each gateway's own feed has been taken in. It moves in the transaction that takes it in.
CREATE TABLE cursors (gateway text, stream text, position bigint NOT NULL, PRIMARY KEY (gateway, stream));

-- The number of the last record. Its lock makes the numbers follow the order of the commits, with no gap.
CREATE TABLE feed (last bigint NOT NULL);
INSERT INTO feed VALUES (0);

-- Records as they are in their logs, a line each. Many to a row, so that they compress.
CREATE TABLE batches (
    id bigint GENERATED ALWAYS AS IDENTITY PRIMARY KEY,
    first bigint UNIQUE,
    gateway text NOT NULL,
    arrived timestamptz NOT NULL DEFAULT now(),
    lines text NOT NULL
);

CREATE VIEW records AS
    SELECT first + place - 1 AS number, gateway, arrived, line::json AS record
    FROM batches, string_to_table(lines, E'\n') WITH ORDINALITY AS split (line, place);

-- Which of a machine's own events have arrived. One that changes gateways may have given an event to both.
CREATE TABLE runs (
    run text PRIMARY KEY,
    numbers int8multirange NOT NULL,
    repeated int8multirange NOT NULL DEFAULT '{}',
    began timestamptz NOT NULL DEFAULT now()
);
CREATE INDEX ON runs (began);

-- The labels of each log that is open, as of its gateway's cursor for usage.
CREATE TABLE starts (gateway text, cell text, labels jsonb NOT NULL, PRIMARY KEY (gateway, cell));

CREATE TABLE usage (
    minute timestamptz,
    gateway text,
    cell text,
    labels_digest uuid,
    labels jsonb NOT NULL,
    requests numeric NOT NULL,
    connections numeric NOT NULL,
    denied numeric NOT NULL,
    bytes_out numeric NOT NULL,
    bytes_in numeric NOT NULL,
    tokens_in numeric NOT NULL,
    tokens_out numeric NOT NULL,
    PRIMARY KEY (minute, gateway, cell, labels_digest)
);
