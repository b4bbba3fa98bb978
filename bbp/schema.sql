-- The bbp database. Comments sit inside the statements so that `.schema` shows them.

CREATE TABLE trajectories (
    -- A model's series of checkpoints.
    id INTEGER PRIMARY KEY AUTOINCREMENT,
    name TEXT NOT NULL UNIQUE,
    blocks INTEGER NOT NULL CHECK (blocks >= 3),  -- N, numbered 0 to N-1
    dtype TEXT,                          -- fixed within a trajectory; NULL if imported
    note TEXT,                           -- shown with every result: a credit, or "demo"
    revision INTEGER NOT NULL DEFAULT 0,  -- rises with every change to its measurements
    was_moved INTEGER NOT NULL DEFAULT 0,  -- 1 if it was named after a folder that has another name now
    image_blocks TEXT NOT NULL DEFAULT '[]'  -- JSON array: those that never run on text, and are not measured
) STRICT;

CREATE TABLE contexts (
    -- The text or task that one domain of a trajectory is measured on. Imports know only `windows`.
    id INTEGER PRIMARY KEY AUTOINCREMENT,
    trajectory_id INTEGER NOT NULL REFERENCES trajectories ON DELETE CASCADE,
    domain TEXT NOT NULL,
    windows INTEGER NOT NULL,  -- how many make a whole profile; 0 if only pooled rows exist
    length INTEGER,            -- predictions per window; NULL where they differ
    text_seeds TEXT,           -- JSON array
    bos INTEGER,               -- the first token of `opening`, if any
    text_source TEXT,
    text_sha256 TEXT,          -- of the decoded text, as UTF-8
    text_tokens INTEGER,
    tokenizer_source TEXT,
    tokenizer_sha256 TEXT,     -- of the tokenizer's files; saves tokenizing again
    context_sha256 TEXT,       -- of `opening` and every window's token ids: the context's identity
    text_options TEXT,         -- JSON object: the options that the text was read with; NULL in format 1
    kind TEXT NOT NULL DEFAULT 'text',  -- text; task, whose windows are items; or answers (--answers-only, --generate)
    role TEXT,                 -- in a pruning: selection, which chooses the blocks; report or long, which show the cost;
                               -- fitting, the model's own text for the repairs
    given_name TEXT,           -- in a pruning: the name of the text or task that these windows are cut from
    opening TEXT NOT NULL DEFAULT '[]',  -- JSON array: all the tokens put before each window of a text
    UNIQUE (trajectory_id, domain)
) STRICT;

CREATE TABLE windows (
    -- The token ids that every checkpoint, run and intervention of a context sees.
    context_id INTEGER NOT NULL REFERENCES contexts ON DELETE CASCADE,
    window INTEGER NOT NULL,      -- from 0, seed by seed
    text_seed INTEGER NOT NULL,
    seed_index INTEGER NOT NULL,  -- from 0, within its seed
    token_start INTEGER NOT NULL,  -- of an item: its line, row or number in its source
    token_ids BLOB NOT NULL,      -- length + 1 little-endian int32, without BOS; of an item, each choice's with BOS
    layout TEXT,                  -- of an item, a JSON object: each choice's length and scored positions, and gold
    PRIMARY KEY (context_id, window)
) STRICT;

CREATE TABLE checkpoints (
    -- Training order is (stage, step).
    id INTEGER PRIMARY KEY AUTOINCREMENT,
    trajectory_id INTEGER NOT NULL REFERENCES trajectories ON DELETE CASCADE,
    run TEXT NOT NULL,
    name TEXT NOT NULL,
    stage INTEGER NOT NULL DEFAULT 0,  -- from names such as stage2-step100, or from the order given; else 0
    step INTEGER NOT NULL,             -- from the name, else from the order given
    source TEXT,                       -- a folder, or a hub id@revision; NULL if imported
    hub_commit TEXT,
    weights_sha256 TEXT,               -- of the tensors, whatever files hold them
    config_sha256 TEXT,                -- of config.json, less its bookkeeping keys
    shards TEXT,                       -- JSON object: each weight file's share of weights_sha256
    companions TEXT,                   -- JSON object: the base model and config it was loaded with, if not its own
    placement TEXT NOT NULL DEFAULT 'name',  -- what decided stage and step: name; given (--order given);
                                             -- corrected (bbp reorder); base or final (a run's two ends)
    weight_sample BLOB,                -- of a monitor's record: a few weights, as little-endian float32 [tensor, 64],
                                       -- by which a resumed training is known again
    UNIQUE (trajectory_id, run, name),
    UNIQUE (trajectory_id, run, stage, step)
) STRICT;

CREATE TABLE executions (
    -- Where and how rows were measured. This is provenance, never identity.
    id INTEGER PRIMARY KEY AUTOINCREMENT,
    started TEXT NOT NULL,     -- UTC, ISO 8601
    device TEXT NOT NULL,
    environment TEXT NOT NULL  -- JSON object: versions, kernels, attention, TF32, batch size
) STRICT;

CREATE TABLE measurements (
    -- One intervention at one block on one window. Finished work is whatever rows exist.
    -- Metrics are means over `positions`, in nats; NULL where an import lacks them.
    id INTEGER PRIMARY KEY AUTOINCREMENT,
    checkpoint_id INTEGER NOT NULL REFERENCES checkpoints ON DELETE CASCADE,
    context_id INTEGER NOT NULL REFERENCES contexts ON DELETE CASCADE,
    intervention TEXT NOT NULL,  -- bypass, attention, mlp, span, repeat, swap, keep-first, mean, quantize,
                                 -- quantize-all, prune, repair, or a perturbation: matched, natural, random, permuted
    setting REAL,                -- NAME:N, prune: how many blocks or bits; matched, natural: the scale;
                                 -- random: the seed; permuted: the shift; repair: identifies the fitting text
    partner_id INTEGER REFERENCES checkpoints ON DELETE CASCADE,  -- a perturbation's other checkpoint
    dropped TEXT,                -- prune, repair: JSON array of all the bypassed blocks
    block INTEGER NOT NULL,      -- span, prune: the first one bypassed
    window INTEGER,              -- NULL for an imported row that is pooled over windows
    positions INTEGER NOT NULL CHECK (positions >= 0),
    excluded INTEGER NOT NULL DEFAULT 0,  -- positions left unperturbed, and not in `positions`
    disagreements INTEGER NOT NULL CHECK (disagreements BETWEEN 0 AND positions),
    ambiguous INTEGER,            -- u: positions whose top two logits are within one spacing
    clear_disagreements INTEGER,  -- d: disagreements among the other positions
    kl REAL,
    js REAL,
    nll_change REAL,
    margin_loss REAL,
    intact_nll REAL,
    intact_margin REAL,
    r_nat REAL,             -- RMS(h - h+) / (RMS(h+) + 1e-8) of the intact pass
    block_influence REAL,   -- 1 - cos(h, h+); for a span, from its input to its output
    angular_distance REAL,  -- arccos(cos(h, h+)) / pi
    execution_id INTEGER REFERENCES executions,
    accuracy REAL,              -- of a task: 1 if the item is right under the intervention, else 0
    intact_accuracy REAL,
    accuracy_norm REAL,         -- with choices: the same, with each score divided by the choice's characters
    intact_accuracy_norm REAL,
    residual_rms REAL,     -- RMS(h+) of the intact pass after the last changed block, without the first input position
    top_token_share REAL,  -- of a text: the share of the window's intact predictions that are its commonest one
    first_kl REAL,         -- of answers: the KL at the window's first scored position
    last_kl REAL,          -- and at its last
    first_block_r_nat REAL,  -- this and the next three: the intact pass at blocks 0 and N-1, whichever block is changed
    last_block_r_nat REAL,
    first_block_residual_rms REAL,
    last_block_residual_rms REAL
) STRICT;

CREATE UNIQUE INDEX measurement_identity ON measurements (
    -- NULLs in a unique key would allow duplicates.
    checkpoint_id, context_id, intervention, coalesce(setting, -1), coalesce(partner_id, -1),
    coalesce(dropped, ''), block, coalesce(window, -1)
);

CREATE TABLE token_values (
    -- Per-token values of a measurement: for perturbations, and for eval with --per-token.
    measurement_id INTEGER PRIMARY KEY REFERENCES measurements ON DELETE CASCADE,
    fields TEXT NOT NULL,  -- JSON array of names
    data BLOB NOT NULL     -- little-endian float32, [field, position], excluded positions too
) STRICT;

CREATE TABLE update_sizes (
    -- Per-token sizes of the intact pass, from which a pair's common target is set.
    checkpoint_id INTEGER NOT NULL REFERENCES checkpoints ON DELETE CASCADE,
    context_id INTEGER NOT NULL REFERENCES contexts ON DELETE CASCADE,
    window INTEGER NOT NULL,
    data BLOB NOT NULL,  -- little-endian float32, [(r_nat, RMS(h+)), block, input position]
    PRIMARY KEY (checkpoint_id, context_id, window)
) STRICT;

CREATE TABLE requests (
    -- Work that was asked for. Beside `measurements`, it tells what is missing. For a pair of
    -- checkpoints it holds the last command's settings, which are the ones analysed.
    checkpoint_id INTEGER NOT NULL REFERENCES checkpoints ON DELETE CASCADE,
    context_id INTEGER NOT NULL REFERENCES contexts ON DELETE CASCADE,
    intervention TEXT NOT NULL,
    setting REAL,
    partner_id INTEGER REFERENCES checkpoints ON DELETE CASCADE,
    block INTEGER NOT NULL,
    dropped TEXT
) STRICT;

CREATE UNIQUE INDEX request_identity ON requests (
    checkpoint_id, context_id, intervention, coalesce(setting, -1), coalesce(partner_id, -1), block,
    coalesce(dropped, '')
);

CREATE TABLE checks (
    -- Numerical checks, with the worst value seen. A batch that fails one is not stored.
    checkpoint_id INTEGER NOT NULL REFERENCES checkpoints ON DELETE CASCADE,
    job TEXT NOT NULL,  -- eval, matched, directions or prune
    name TEXT NOT NULL,
    passed INTEGER NOT NULL,
    value REAL,         -- NULL if it was not finite
    bound REAL NOT NULL,  -- the check passes where value <= bound
    PRIMARY KEY (checkpoint_id, job, name)
) STRICT;

CREATE TABLE failures (
    -- Why a checkpoint's last attempt failed. A later success removes the row.
    checkpoint_id INTEGER NOT NULL REFERENCES checkpoints ON DELETE CASCADE,
    job TEXT NOT NULL,
    time TEXT NOT NULL,  -- UTC, ISO 8601
    message TEXT NOT NULL,
    PRIMARY KEY (checkpoint_id, job)
) STRICT;

CREATE TABLE file_checksums (
    -- A cache, so that unchanged weight files are not read again. Safe to empty.
    path TEXT PRIMARY KEY,
    signature TEXT NOT NULL,  -- size, times and inode
    sha256 TEXT NOT NULL
) STRICT;

CREATE TABLE analyses (
    -- One computation of one analysis. Computing it again replaces it.
    id INTEGER PRIMARY KEY AUTOINCREMENT,
    name TEXT NOT NULL,
    trajectory_id INTEGER REFERENCES trajectories ON DELETE CASCADE,  -- NULL: all of them
    metric TEXT NOT NULL,        -- the one asked for; '' if the analysis chooses its own
    intervention TEXT NOT NULL,  -- what was analysed: bypass, attention, span:2, bypass+ends, ...
    options TEXT NOT NULL,       -- JSON object: seeds, draws, thresholds, bbp's version
    revision INTEGER NOT NULL,   -- of the trajectory when it was read; for all, their sum; -1 if outdated
    version INTEGER NOT NULL DEFAULT 1  -- of the analysis's code
) STRICT;

CREATE UNIQUE INDEX analysis_identity ON analyses (
    name, coalesce(trajectory_id, -1), metric, intervention
);

CREATE TABLE estimates (
    -- The rows of an analysis. The `results` view is the way to read them.
    id INTEGER PRIMARY KEY AUTOINCREMENT,
    analysis_id INTEGER NOT NULL REFERENCES analyses ON DELETE CASCADE,
    run TEXT,         -- NULL for a statistic over several runs
    domain TEXT,
    metric TEXT,
    name TEXT NOT NULL,
    estimate REAL,    -- NULL if undefined; `note` says why
    low REAL,
    high REAL,
    block INTEGER,    -- this and the next seven tell rows of one name apart
    checkpoint TEXT,
    versus TEXT,      -- a second checkpoint or domain
    lag INTEGER,
    scale REAL,
    stratum INTEGER,
    part TEXT,        -- a control family, regression model, left-out run, ...
    dropped TEXT,     -- prune: JSON array of blocks
    method TEXT,      -- what low and high are, and which unit was resampled
    note TEXT,
    resampled TEXT,   -- the unit behind the interval: runs, windows or items
    resampled_count INTEGER,  -- how many of those there were
    role TEXT,        -- prune: this and the next are those of the context that the cost was measured on
    given_name TEXT
) STRICT;

CREATE INDEX estimates_by_analysis ON estimates (analysis_id);

CREATE TRIGGER measurement_inserted AFTER INSERT ON measurements BEGIN
    -- This trigger and the next seven mark results as stale.
    UPDATE trajectories SET revision = revision + 1
    WHERE id = (SELECT trajectory_id FROM contexts WHERE id = NEW.context_id);
END;

CREATE TRIGGER measurement_updated AFTER UPDATE ON measurements BEGIN
    UPDATE trajectories SET revision = revision + 1
    WHERE id = (SELECT trajectory_id FROM contexts WHERE id = NEW.context_id);
END;

CREATE TRIGGER measurement_deleted AFTER DELETE ON measurements BEGIN
    UPDATE trajectories SET revision = revision + 1
    WHERE id = (SELECT trajectory_id FROM contexts WHERE id = OLD.context_id);
END;

CREATE TRIGGER request_inserted AFTER INSERT ON requests BEGIN
    UPDATE trajectories SET revision = revision + 1
    WHERE id = (SELECT trajectory_id FROM contexts WHERE id = NEW.context_id);
END;

CREATE TRIGGER request_deleted AFTER DELETE ON requests BEGIN
    UPDATE trajectories SET revision = revision + 1
    WHERE id = (SELECT trajectory_id FROM contexts WHERE id = OLD.context_id);
END;

CREATE TRIGGER checkpoint_deleted AFTER DELETE ON checkpoints BEGIN
    UPDATE trajectories SET revision = revision + 1 WHERE id = OLD.trajectory_id;
END;

CREATE TRIGGER checkpoint_moved AFTER UPDATE OF run, name, stage, step ON checkpoints BEGIN
    UPDATE trajectories SET revision = revision + 1 WHERE id = NEW.trajectory_id;
END;

CREATE TRIGGER context_deleted AFTER DELETE ON contexts BEGIN
    UPDATE trajectories SET revision = revision + 1 WHERE id = OLD.trajectory_id;
END;

CREATE TRIGGER trajectory_deleted AFTER DELETE ON trajectories BEGIN
    -- A sum of revisions could come back to an old value.
    UPDATE analyses SET revision = -1 WHERE trajectory_id IS NULL;
END;

CREATE VIEW window_counts AS
SELECT
    -- Whole-block bypass of the interior blocks, per window.
    t.name AS trajectory, k.run, c.domain, k.name AS checkpoint, k.stage, k.step, m.block, m.window,
    m.positions, m.disagreements, 1.0 * m.disagreements / m.positions AS disagreement,
    m.kl, m.js, m.nll_change, m.margin_loss, m.intact_nll, m.intact_margin, m.r_nat,
    m.block_influence, m.angular_distance, m.ambiguous, m.clear_disagreements,
    m.accuracy, m.intact_accuracy, m.accuracy_norm, m.intact_accuracy_norm, m.residual_rms, m.top_token_share,
    m.first_kl, m.last_kl
FROM measurements m
JOIN checkpoints k ON k.id = m.checkpoint_id
JOIN contexts c ON c.id = m.context_id
JOIN trajectories t ON t.id = k.trajectory_id
WHERE m.intervention = 'bypass' AND m.window IS NOT NULL AND m.block BETWEEN 1 AND t.blocks - 2;

CREATE VIEW responses AS
SELECT
    -- Every intervention, pooled over windows. A row appears once all its windows are measured.
    -- An imported pooled row stands in for its windows. A mean is NULL if any window's is.
    t.name AS trajectory, k.run, c.domain, k.name AS checkpoint, k.stage, k.step,
    m.intervention, m.setting, p.name AS partner, m.dropped, m.block,
    sum(m.positions) AS positions, sum(m.excluded) AS excluded,
    sum(m.disagreements) AS disagreements,
    1.0 * sum(m.disagreements) / sum(m.positions) AS disagreement,
    iif(count(m.kl) = sum(m.positions > 0),
        iif(count(*) = 1, m.kl, sum(m.kl * m.positions) / sum(m.positions)), NULL) AS kl,
    iif(count(m.js) = sum(m.positions > 0),
        iif(count(*) = 1, m.js, sum(m.js * m.positions) / sum(m.positions)), NULL) AS js,
    iif(count(m.nll_change) = sum(m.positions > 0),
        iif(count(*) = 1, m.nll_change, sum(m.nll_change * m.positions) / sum(m.positions)), NULL) AS nll_change,
    iif(count(m.margin_loss) = sum(m.positions > 0),
        iif(count(*) = 1, m.margin_loss, sum(m.margin_loss * m.positions) / sum(m.positions)), NULL) AS margin_loss,
    iif(count(m.intact_nll) = sum(m.positions > 0),
        iif(count(*) = 1, m.intact_nll, sum(m.intact_nll * m.positions) / sum(m.positions)), NULL) AS intact_nll,
    iif(count(m.intact_margin) = sum(m.positions > 0),
        iif(count(*) = 1, m.intact_margin, sum(m.intact_margin * m.positions) / sum(m.positions)), NULL) AS intact_margin,
    iif(count(m.r_nat) = sum(m.positions > 0),
        iif(count(*) = 1, m.r_nat, sum(m.r_nat * m.positions) / sum(m.positions)), NULL) AS r_nat,
    iif(count(m.block_influence) = sum(m.positions > 0),
        iif(count(*) = 1, m.block_influence, sum(m.block_influence * m.positions) / sum(m.positions)), NULL) AS block_influence,
    iif(count(m.angular_distance) = sum(m.positions > 0),
        iif(count(*) = 1, m.angular_distance, sum(m.angular_distance * m.positions) / sum(m.positions)), NULL) AS angular_distance,
    iif(count(m.ambiguous) = count(*), sum(m.ambiguous), NULL) AS ambiguous,
    iif(count(m.clear_disagreements) = count(*), sum(m.clear_disagreements), NULL) AS clear_disagreements,
    iif(count(m.accuracy) = count(*), avg(m.accuracy), NULL) AS accuracy,
    iif(count(m.intact_accuracy) = count(*), avg(m.intact_accuracy), NULL) AS intact_accuracy,
    iif(count(m.accuracy_norm) = count(*), avg(m.accuracy_norm), NULL) AS accuracy_norm,
    iif(count(m.intact_accuracy_norm) = count(*), avg(m.intact_accuracy_norm), NULL) AS intact_accuracy_norm,
    iif(count(m.residual_rms) = sum(m.positions > 0),
        iif(count(*) = 1, m.residual_rms, sum(m.residual_rms * m.positions) / sum(m.positions)), NULL) AS residual_rms,
    iif(count(m.top_token_share) = sum(m.positions > 0),
        iif(count(*) = 1, m.top_token_share, sum(m.top_token_share * m.positions) / sum(m.positions)), NULL) AS top_token_share,
    iif(count(m.first_kl) = count(*), avg(m.first_kl), NULL) AS first_kl,
    iif(count(m.last_kl) = count(*), avg(m.last_kl), NULL) AS last_kl
FROM measurements m
JOIN checkpoints k ON k.id = m.checkpoint_id
JOIN contexts c ON c.id = m.context_id
JOIN trajectories t ON t.id = k.trajectory_id
LEFT JOIN checkpoints p ON p.id = m.partner_id
GROUP BY m.checkpoint_id, m.context_id, m.intervention, m.setting, m.partner_id, m.dropped, m.block,
    m.window IS NULL
HAVING m.window IS NULL OR (count(*) = c.windows AND NOT EXISTS (
    SELECT 1 FROM measurements pooled
    WHERE pooled.checkpoint_id = m.checkpoint_id AND pooled.context_id = m.context_id
        AND pooled.intervention = m.intervention AND coalesce(pooled.setting, -1) = coalesce(m.setting, -1)
        AND coalesce(pooled.partner_id, -1) = -1 AND coalesce(pooled.dropped, '') = ''
        AND pooled.block = m.block AND coalesce(pooled.window, -1) = -1
));

CREATE VIEW profiles AS
SELECT
    -- Whole-block bypass of the interior blocks, pooled over windows.
    r.trajectory, r.run, r.domain, r.checkpoint, r.stage, r.step, r.block,
    r.positions, r.disagreements, r.disagreement,
    r.kl, r.js, r.nll_change, r.margin_loss, r.intact_nll, r.intact_margin, r.r_nat,
    r.block_influence, r.angular_distance, r.ambiguous, r.clear_disagreements,
    r.accuracy, r.intact_accuracy, r.accuracy_norm, r.intact_accuracy_norm, r.residual_rms, r.top_token_share,
    r.first_kl, r.last_kl
FROM responses r
JOIN trajectories t ON t.name = r.trajectory
WHERE r.intervention = 'bypass' AND r.block BETWEEN 1 AND t.blocks - 2;

CREATE VIEW results AS
SELECT
    -- Every stored statistic. `stale` is 1 where the measurements or the analysis have changed since.
    a.name AS analysis, t.name AS trajectory, e.run, e.domain, e.metric, e.name,
    e.estimate, e.low, e.high, e.block, e.checkpoint, e.versus, e.lag, e.scale, e.stratum, e.part,
    e.dropped, e.method, e.note, a.intervention,
    a.revision <> coalesce(t.revision, (SELECT total(revision) FROM trajectories)) AS stale,
    e.resampled, e.resampled_count, e.role, e.given_name
FROM estimates e
JOIN analyses a ON a.id = e.analysis_id
LEFT JOIN trajectories t ON t.id = a.trajectory_id
WHERE a.trajectory_id IS NULL OR t.id IS NOT NULL;
