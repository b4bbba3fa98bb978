PRAGMA application_id = 1650618417;
PRAGMA user_version = 4;
BEGIN TRANSACTION;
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
INSERT INTO "analyses" VALUES(1,'persistence',1,'disagreement','bypass','{"draws": null, "seed": null, "splits": 1000, "top": null, "pair": null, "adequate_r2": 0.2, "min_specificity": 0.05, "min_gain": 0.01, "bbp": "0.1.0"}',32,2);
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
INSERT INTO "checkpoints" VALUES(1,1,'0','checkpoint-1',0,1,'/data/run/checkpoint-1',NULL,'f05e669e26b6b4bd4c0d4b88b2e9936f2bc64c2a2e68f6920cd72941c52bbee2','1d695e019b02ff66e0d2722eeaa3fae678427cb4862fa570b076a90487d31cc4','{"model.safetensors": "f05e669e26b6b4bd4c0d4b88b2e9936f2bc64c2a2e68f6920cd72941c52bbee2"}',NULL,'name',NULL);
INSERT INTO "checkpoints" VALUES(2,1,'0','checkpoint-2',0,2,'/data/run/checkpoint-2',NULL,'abeb4138a7530e55395b4395fbf670a1695a13f1c5eb6f86e8ffbc15a97a7e79','1d695e019b02ff66e0d2722eeaa3fae678427cb4862fa570b076a90487d31cc4','{"model.safetensors": "abeb4138a7530e55395b4395fbf670a1695a13f1c5eb6f86e8ffbc15a97a7e79"}',NULL,'name',NULL);
INSERT INTO "checkpoints" VALUES(3,2,'0','checkpoint-1',0,1,'/data/tasks/checkpoint-1',NULL,'55a81e514b48fe4c60a24dc6cffd2bbbc937f054afb48ffa8ad7fc5cc86ca65b','70f68a61a74a906d743ecb40808d6742fc6e3a52444029f75ed5c6940f1c044a','{"model.safetensors": "55a81e514b48fe4c60a24dc6cffd2bbbc937f054afb48ffa8ad7fc5cc86ca65b"}',NULL,'name',NULL);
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
INSERT INTO "checks" VALUES(1,'eval','finite_logits',1,0.0,0.0);
INSERT INTO "checks" VALUES(1,'eval','finite_metrics',1,0.0,0.0);
INSERT INTO "checks" VALUES(1,'eval','token_counts',1,0.0,0.0);
INSERT INTO "checks" VALUES(1,'eval','normalized_probabilities',1,2.384185791015625e-07,0.0001);
INSERT INTO "checks" VALUES(1,'eval','repeated_pass',1,0.0,1.0);
INSERT INTO "checks" VALUES(1,'eval','identity',1,0.0,0.0);
INSERT INTO "checks" VALUES(1,'eval','fast_engine',1,4.50764167148874801693e-04,1.0);
INSERT INTO "checks" VALUES(2,'eval','finite_logits',1,0.0,0.0);
INSERT INTO "checks" VALUES(2,'eval','finite_metrics',1,0.0,0.0);
INSERT INTO "checks" VALUES(2,'eval','token_counts',1,0.0,0.0);
INSERT INTO "checks" VALUES(2,'eval','normalized_probabilities',1,2.384185791015625e-07,0.0001);
INSERT INTO "checks" VALUES(2,'eval','repeated_pass',1,0.0,1.0);
INSERT INTO "checks" VALUES(2,'eval','identity',1,0.0,0.0);
INSERT INTO "checks" VALUES(2,'eval','fast_engine',1,1.0032593756675453004e-03,1.0);
INSERT INTO "checks" VALUES(1,'matched','finite_logits',1,0.0,0.0);
INSERT INTO "checks" VALUES(1,'matched','finite_metrics',1,0.0,0.0);
INSERT INTO "checks" VALUES(1,'matched','token_counts',1,0.0,0.0);
INSERT INTO "checks" VALUES(1,'matched','normalized_probabilities',1,1.78813934326171875e-07,0.0001);
INSERT INTO "checks" VALUES(1,'matched','repeated_pass',1,0.0,1.0);
INSERT INTO "checks" VALUES(1,'matched','identity',1,0.0,0.0);
INSERT INTO "checks" VALUES(1,'matched','fast_engine',1,4.50764167148874801693e-04,1.0);
INSERT INTO "checks" VALUES(2,'matched','finite_logits',1,0.0,0.0);
INSERT INTO "checks" VALUES(2,'matched','finite_metrics',1,0.0,0.0);
INSERT INTO "checks" VALUES(2,'matched','token_counts',1,0.0,0.0);
INSERT INTO "checks" VALUES(2,'matched','normalized_probabilities',1,2.384185791015625e-07,0.0001);
INSERT INTO "checks" VALUES(2,'matched','repeated_pass',1,0.0,1.0);
INSERT INTO "checks" VALUES(2,'matched','identity',1,0.0,0.0);
INSERT INTO "checks" VALUES(2,'matched','fast_engine',1,1.0032593756675453004e-03,1.0);
INSERT INTO "checks" VALUES(2,'matched','ideal_target_error',1,1.01247699931263923645e-02,1.0);
INSERT INTO "checks" VALUES(2,'matched','observed_target_error',1,0.0,5.0e-07);
INSERT INTO "checks" VALUES(1,'matched','ideal_target_error',1,1.44683280959725379943e-02,1.0);
INSERT INTO "checks" VALUES(1,'matched','observed_target_error',1,0.0,5.0e-07);
INSERT INTO "checks" VALUES(3,'eval','finite_logits',1,0.0,0.0);
INSERT INTO "checks" VALUES(3,'eval','finite_metrics',1,0.0,0.0);
INSERT INTO "checks" VALUES(3,'eval','token_counts',1,0.0,0.0);
INSERT INTO "checks" VALUES(3,'eval','normalized_probabilities',1,1.78813934326171875e-07,0.0001);
INSERT INTO "checks" VALUES(3,'eval','repeated_pass',1,0.0,1.0);
INSERT INTO "checks" VALUES(3,'eval','identity',1,0.0,0.0);
INSERT INTO "checks" VALUES(3,'eval','fast_engine',1,3.41094606727218227753e-04,1.0);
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
INSERT INTO "contexts" VALUES(1,1,'text',3,4,'[11]',NULL,'/data/text.txt','7a67634acfb545e0a1cfe032145ffcd467179c54a629302c229d58bea1d19432',19999,'/data/run/checkpoint-1','4a3d74ec2e55ecf170ac86345e513bb248bd8a6880a4daf1c0e5559342066367','bb9536a26aa116641b855c575db5f14ee7d32c548c357a467433a6f172d1dcdf','{"text_field": [], "max_text": 8000000, "token_dtype": null, "tokenizer": null}','text',NULL,NULL,'[]');
INSERT INTO "contexts" VALUES(2,2,'task',2,NULL,'[11]',NULL,'/data/task.jsonl','5764c3ba57da1dbeaab66bee688b66e121508f3ce32e6562e70d11549137f882',183,'/data/tasks/checkpoint-1','4a3d74ec2e55ecf170ac86345e513bb248bd8a6880a4daf1c0e5559342066367','a771c67aac9317a54f4c62fe3678065036083522f4e595b2f6cbc866e9ea7ed2','{"text_field": [], "text_seeds": [11, 23, 37], "items": null, "tokenizer": null, "read_as": "2 of 2 items with choices, which gold names by counting from 0 (fields context, choices, gold)"}','task',NULL,NULL,'[]');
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
INSERT INTO "estimates" VALUES(1,1,'0','text','disagreement','endpoint_change',-2.9166666666666668517e-01,NULL,NULL,NULL,NULL,NULL,NULL,NULL,NULL,NULL,NULL,NULL,NULL,NULL,NULL,NULL,NULL);
INSERT INTO "estimates" VALUES(2,1,'0','text','disagreement','adjacent_rho',NULL,NULL,NULL,NULL,NULL,NULL,NULL,NULL,NULL,NULL,NULL,NULL,'the profile is constant at checkpoint-2',NULL,NULL,NULL,NULL);
INSERT INTO "estimates" VALUES(3,1,'0','text','disagreement','endpoint_rho',NULL,NULL,NULL,NULL,NULL,NULL,NULL,NULL,NULL,NULL,NULL,NULL,'the profile is constant at checkpoint-2',NULL,NULL,NULL,NULL);
INSERT INTO "estimates" VALUES(4,1,'0','text','disagreement','split_half_rho',NULL,NULL,NULL,NULL,NULL,NULL,NULL,NULL,NULL,NULL,NULL,NULL,'the profile is constant at checkpoint-2',NULL,NULL,NULL,NULL);
INSERT INTO "estimates" VALUES(5,1,'0','text','disagreement','affine_r2',NULL,NULL,NULL,NULL,NULL,NULL,NULL,NULL,NULL,NULL,NULL,NULL,'the profile is constant at checkpoint-2',NULL,NULL,NULL,NULL);
INSERT INTO "estimates" VALUES(6,1,'0','text','disagreement','affine_intercept',4.1666666666666668517e-01,NULL,NULL,NULL,NULL,NULL,NULL,NULL,NULL,NULL,NULL,NULL,NULL,NULL,NULL,NULL,NULL);
INSERT INTO "estimates" VALUES(7,1,'0','text','disagreement','affine_slope',0.0,NULL,NULL,NULL,NULL,NULL,NULL,NULL,NULL,NULL,NULL,NULL,NULL,NULL,NULL,NULL,NULL);
INSERT INTO "estimates" VALUES(8,1,'0','text','disagreement','affine_residual',0.0,NULL,NULL,1,NULL,NULL,NULL,NULL,NULL,NULL,NULL,NULL,NULL,NULL,NULL,NULL,NULL);
INSERT INTO "estimates" VALUES(9,1,'0','text','disagreement','affine_residual',0.0,NULL,NULL,2,NULL,NULL,NULL,NULL,NULL,NULL,NULL,NULL,NULL,NULL,NULL,NULL,NULL);
INSERT INTO "estimates" VALUES(10,1,'0','text','disagreement','checkpoint_split_half_rho',-0.392,NULL,NULL,NULL,'checkpoint-1',NULL,NULL,NULL,NULL,NULL,NULL,'mean over 1,000 splits of the windows into halves (seed 20260925)',NULL,NULL,NULL,NULL,NULL);
INSERT INTO "estimates" VALUES(11,1,'0','text','disagreement','checkpoint_split_half_rho',NULL,NULL,NULL,NULL,'checkpoint-2',NULL,NULL,NULL,NULL,NULL,NULL,NULL,'the profile is constant at checkpoint-2',NULL,NULL,NULL,NULL);
INSERT INTO "estimates" VALUES(12,1,'0','text','disagreement','lag_rho',NULL,NULL,NULL,NULL,NULL,NULL,1,NULL,NULL,NULL,NULL,NULL,'the profile is constant at checkpoint-2',NULL,NULL,NULL,NULL);
INSERT INTO "estimates" VALUES(13,1,'0','text','disagreement','rho',1.0,NULL,NULL,NULL,'checkpoint-1','checkpoint-1',NULL,NULL,NULL,NULL,NULL,NULL,NULL,NULL,NULL,NULL,NULL);
INSERT INTO "estimates" VALUES(14,1,'0','text','disagreement','rho',NULL,NULL,NULL,NULL,'checkpoint-1','checkpoint-2',NULL,NULL,NULL,NULL,NULL,NULL,'the profile is constant at checkpoint-2',NULL,NULL,NULL,NULL);
INSERT INTO "estimates" VALUES(15,1,'0','text','disagreement','rho',NULL,NULL,NULL,NULL,'checkpoint-2','checkpoint-1',NULL,NULL,NULL,NULL,NULL,NULL,'the profile is constant at checkpoint-2',NULL,NULL,NULL,NULL);
INSERT INTO "estimates" VALUES(16,1,'0','text','disagreement','rho',NULL,NULL,NULL,NULL,'checkpoint-2','checkpoint-2',NULL,NULL,NULL,NULL,NULL,NULL,'the profile is constant at checkpoint-2',NULL,NULL,NULL,NULL);
CREATE TABLE executions (
    -- Where and how rows were measured. This is provenance, never identity.
    id INTEGER PRIMARY KEY AUTOINCREMENT,
    started TEXT NOT NULL,     -- UTC, ISO 8601
    device TEXT NOT NULL,
    environment TEXT NOT NULL  -- JSON object: versions, kernels, attention, TF32, batch size
) STRICT;
INSERT INTO "executions" VALUES(1,'2026-12-25T12:22:36+00:00','cpu (AMD EPYC)','{"bbp": "0.1.0", "python": "3.11.7", "torch": "2.13.0+cpu", "transformers": "5.27.1", "attention": "sdpa", "matrix_kernels": "bbp", "metric_kernels": "bbp", "tf32": false, "reduced_precision_reductions": false, "streamed": false, "method": "sweep", "batch_size": 6}');
INSERT INTO "executions" VALUES(2,'2026-12-25T12:22:37+00:00','cpu (AMD EPYC)','{"bbp": "0.1.0", "python": "3.11.7", "torch": "2.13.0+cpu", "transformers": "5.27.1", "attention": "sdpa", "matrix_kernels": "bbp", "metric_kernels": "bbp", "tf32": false, "reduced_precision_reductions": false, "streamed": false, "method": "sweep", "batch_size": 6}');
INSERT INTO "executions" VALUES(3,'2026-12-25T12:22:38+00:00','cpu (AMD EPYC)','{"bbp": "0.1.0", "python": "3.11.7", "torch": "2.13.0+cpu", "transformers": "5.27.1", "attention": "sdpa", "matrix_kernels": "bbp", "metric_kernels": "bbp", "tf32": false, "reduced_precision_reductions": false, "streamed": false, "method": "sweep", "batch_size": 6}');
INSERT INTO "executions" VALUES(4,'2026-12-25T12:22:39+00:00','cpu (AMD EPYC)','{"bbp": "0.1.0", "python": "3.11.7", "torch": "2.13.0+cpu", "transformers": "5.27.1", "attention": "sdpa", "matrix_kernels": "bbp", "metric_kernels": "bbp", "tf32": false, "reduced_precision_reductions": false, "streamed": false, "method": "sweep", "batch_size": 6}');
INSERT INTO "executions" VALUES(5,'2026-12-29T15:01:17+00:00','cpu (Intel(R) Xeon(R) Processor)','{"bbp": "0.2.0", "python": "3.11.7", "torch": "2.13.0+cpu", "transformers": "5.27.1", "attention": "sdpa", "matrix_kernels": "bbp", "metric_kernels": "bbp", "tf32": false, "reduced_precision_reductions": false, "streamed": false, "method": "sweep", "batch_size": 6, "vocabulary": 261}');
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
CREATE TABLE measurements (
    -- One intervention at one block on one window. Finished work is whatever rows exist.
    -- Metrics are means over `positions`, in nats; NULL where an import lacks them.
    id INTEGER PRIMARY KEY AUTOINCREMENT,
    checkpoint_id INTEGER NOT NULL REFERENCES checkpoints ON DELETE CASCADE,
    context_id INTEGER NOT NULL REFERENCES contexts ON DELETE CASCADE,
    intervention TEXT NOT NULL,  -- bypass, attention, mlp, span, repeat, swap, keep-first, mean, prune,
                                 -- repair, or a perturbation: matched, natural, random, permuted
    setting REAL,                -- NAME:N, prune: how many blocks; matched, natural: the scale;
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
INSERT INTO "measurements" VALUES(1,1,1,'bypass',NULL,NULL,NULL,1,0,4,0,2,0,2,7.31312334537506103515e-02,1.79947703145444393157e-02,-1.60819962620735168457e-01,7.53223896026611328125e-04,5.6660366058349609375e+00,2.08253145217895507812e-01,5.67160129547119140625e-01,1.6991484910249710083e-01,1.8762839585542678833e-01,1,NULL,NULL,NULL,NULL,NULL,NULL,NULL,NULL,NULL,NULL,NULL,NULL);
INSERT INTO "measurements" VALUES(2,1,1,'bypass',NULL,NULL,NULL,1,1,4,0,4,0,4,1.97674717754125595092e-01,4.63019157759845256805e-02,-7.75981590151786804199e-01,8.30199539661407470703e-01,7.07837331295013427734e+00,2.66411185264587402343e-01,6.93259224295616149902e-01,2.85039667040109634399e-01,2.42038745433092117309e-01,1,NULL,NULL,NULL,NULL,NULL,NULL,NULL,NULL,NULL,NULL,NULL,NULL);
INSERT INTO "measurements" VALUES(3,1,1,'bypass',NULL,NULL,NULL,1,2,4,0,4,0,4,3.72325018048286437988e-01,8.5491396486759185791e-02,1.84345047920942306518e-01,3.81482034921646118164e-01,5.68932080268859863281e+00,2.60469794273376464843e-01,7.85505235195159912109e-01,3.87852430343627929687e-01,2.88875520229339599609e-01,1,NULL,NULL,NULL,NULL,NULL,NULL,NULL,NULL,NULL,NULL,NULL,NULL);
INSERT INTO "measurements" VALUES(4,1,1,'bypass',NULL,NULL,NULL,2,0,4,0,4,0,4,1.93241868168115615844e-01,4.62758038192987442016e-02,3.14473047852516174316e-01,8.72844159603118896484e-02,5.6660366058349609375e+00,2.08253145217895507812e-01,7.284854203462600708e-01,3.17046865820884704589e-01,2.59719263762235641479e-01,1,NULL,NULL,NULL,NULL,NULL,NULL,NULL,NULL,NULL,NULL,NULL,NULL);
INSERT INTO "measurements" VALUES(5,1,1,'bypass',NULL,NULL,NULL,2,1,4,0,1,0,1,2.24449291825294494628e-01,5.32548772171139717102e-02,2.38844901323318481445e-01,-5.8458811044692993164e-01,7.07837331295013427734e+00,2.66411185264587402343e-01,6.43365502357482910156e-01,2.37487658858299255371e-01,2.21720669418573379516e-01,1,NULL,NULL,NULL,NULL,NULL,NULL,NULL,NULL,NULL,NULL,NULL,NULL);
INSERT INTO "measurements" VALUES(6,1,1,'bypass',NULL,NULL,NULL,2,2,4,0,2,0,2,0.0883660614490509,2.17396509833633899688e-02,0.144123412668705,-3.07626247406005859375e-01,5.68932080268859863281e+00,2.60469794273376464843e-01,4.77307714521884918212e-01,1.21071467176079750061e-01,1.57426435500383377075e-01,1,NULL,NULL,NULL,NULL,NULL,NULL,NULL,NULL,NULL,NULL,NULL,NULL);
INSERT INTO "measurements" VALUES(7,2,1,'bypass',NULL,NULL,NULL,1,0,4,0,2,0,2,1.66715018451213836669e-01,4.00865850970149040222e-02,-2.80156217515468597412e-01,3.6328938603401184082e-01,5.85311794281005859375e+00,3.71056973934173583984e-01,0.672319695353508,2.62804504483938217163e-01,2.34925281256437301635e-01,2,NULL,NULL,NULL,NULL,NULL,NULL,NULL,NULL,NULL,NULL,NULL,NULL);
INSERT INTO "measurements" VALUES(8,2,1,'bypass',NULL,NULL,NULL,1,1,4,0,2,0,2,3.76295097172260284423e-01,8.4181826561689376831e-02,6.46611239761114120483e-01,2.5572165846824645996e-01,5.14126414060592651367e+00,1.31166100502014160156e-01,7.3413638770580291748e-01,3.19606956094503402709e-01,2.60167919099330902099e-01,2,NULL,NULL,NULL,NULL,NULL,NULL,NULL,NULL,NULL,NULL,NULL,NULL);
INSERT INTO "measurements" VALUES(9,2,1,'bypass',NULL,NULL,NULL,1,2,4,0,1,0,1,9.31560099124908447265e-02,2.22733987029641866683e-02,-1.79449833929538726806e-01,-1.16259306669235229492e-01,5.88968944549560546875e+00,2.2053679823875427246e-01,5.80374792218208312988e-01,1.90276017412543296813e-01,1.95922914892435073852e-01,2,NULL,NULL,NULL,NULL,NULL,NULL,NULL,NULL,NULL,NULL,NULL,NULL);
INSERT INTO "measurements" VALUES(10,2,1,'bypass',NULL,NULL,NULL,2,0,4,0,0,0,0,1.64060212671756744384e-01,4.08945661038160324096e-02,3.61642859876155853271e-01,1.25081181526184082031e-01,5.85311794281005859375e+00,3.71056973934173583984e-01,7.00226053595542907714e-01,2.93033286929130554199e-01,2.48304359614849090576e-01,2,NULL,NULL,NULL,NULL,NULL,NULL,NULL,NULL,NULL,NULL,NULL,NULL);
INSERT INTO "measurements" VALUES(11,2,1,'bypass',NULL,NULL,NULL,2,1,4,0,2,0,2,1.72700010240077972412e-01,4.04037628322839736938e-02,3.38988203555345535278e-01,-6.64767622947692871093e-03,5.14126414060592651367e+00,1.31166100502014160156e-01,6.15180447697639465332e-01,2.07526490092277526855e-01,2.07460992038249969482e-01,2,NULL,NULL,NULL,NULL,NULL,NULL,NULL,NULL,NULL,NULL,NULL,NULL);
INSERT INTO "measurements" VALUES(12,2,1,'bypass',NULL,NULL,NULL,2,2,4,0,3,0,3,6.50449432432651519775e-02,1.61837986670434474945e-02,2.71079614758491516113e-02,3.13476890325546264648e-01,5.88968944549560546875e+00,2.2053679823875427246e-01,4.26905900239944458007e-01,8.90778321772813796997e-02,1.35272342711687088012e-01,2,NULL,NULL,NULL,NULL,NULL,NULL,NULL,NULL,NULL,NULL,NULL,NULL);
INSERT INTO "measurements" VALUES(13,2,1,'matched',1.0,1,NULL,1,0,4,0,2,0,2,1.13359378650784492492e-01,2.75456067174673080444e-02,-2.71177433431148529052e-01,3.01289379596710205078e-01,5.85311794281005859375e+00,3.71056973934173583984e-01,0.672319695353508,NULL,NULL,3,NULL,NULL,NULL,NULL,NULL,NULL,NULL,NULL,NULL,NULL,NULL,NULL);
INSERT INTO "measurements" VALUES(14,2,1,'matched',1.0,1,NULL,1,1,4,0,2,0,2,3.39883748441934585571e-01,0.0777745358645916,4.50844366103410720825e-01,2.06366986036300659179e-01,5.14126414060592651367e+00,1.31166100502014160156e-01,7.3413638770580291748e-01,NULL,NULL,3,NULL,NULL,NULL,NULL,NULL,NULL,NULL,NULL,NULL,NULL,NULL,NULL);
INSERT INTO "measurements" VALUES(15,2,1,'matched',1.0,1,NULL,1,2,4,0,1,0,1,9.31560099124908447265e-02,2.22733987029641866683e-02,-1.79449833929538726806e-01,-1.16259306669235229492e-01,5.88968944549560546875e+00,2.2053679823875427246e-01,5.80374792218208312988e-01,NULL,NULL,3,NULL,NULL,NULL,NULL,NULL,NULL,NULL,NULL,NULL,NULL,NULL,NULL);
INSERT INTO "measurements" VALUES(16,2,1,'matched',1.0,1,NULL,2,0,4,0,0,0,0,1.58684313297271728515e-01,3.9579953998327255249e-02,3.53369779884815216064e-01,1.18368625640869140625e-01,5.85311794281005859375e+00,3.71056973934173583984e-01,7.00226053595542907714e-01,NULL,NULL,3,NULL,NULL,NULL,NULL,NULL,NULL,NULL,NULL,NULL,NULL,NULL,NULL);
INSERT INTO "measurements" VALUES(17,2,1,'matched',1.0,1,NULL,2,1,4,0,2,0,2,1.63992475718259811401e-01,3.85313918814063072204e-02,3.40123590081930160522e-01,-3.93579006195068359375e-02,5.14126414060592651367e+00,1.31166100502014160156e-01,6.15180447697639465332e-01,NULL,NULL,3,NULL,NULL,NULL,NULL,NULL,NULL,NULL,NULL,NULL,NULL,NULL,NULL);
INSERT INTO "measurements" VALUES(18,2,1,'matched',1.0,1,NULL,2,2,4,0,3,0,3,6.26612510532140731811e-02,1.56046876218169927597e-02,3.28625440597534179687e-02,3.26253086328506469726e-01,5.88968944549560546875e+00,2.2053679823875427246e-01,4.26905900239944458007e-01,NULL,NULL,3,NULL,NULL,NULL,NULL,NULL,NULL,NULL,NULL,NULL,NULL,NULL,NULL);
INSERT INTO "measurements" VALUES(19,1,1,'matched',1.0,2,NULL,1,0,4,0,2,0,2,7.31312334537506103515e-02,1.79947703145444393157e-02,-1.60819962620735168457e-01,7.53223896026611328125e-04,5.6660366058349609375e+00,2.08253145217895507812e-01,5.67160129547119140625e-01,NULL,NULL,4,NULL,NULL,NULL,NULL,NULL,NULL,NULL,NULL,NULL,NULL,NULL,NULL);
INSERT INTO "measurements" VALUES(20,1,1,'matched',1.0,2,NULL,1,1,4,0,4,0,4,1.73652587458491325378e-01,4.12579029798507690429e-02,-7.07787707448005676269e-01,7.67298728227615356445e-01,7.07837331295013427734e+00,2.66411185264587402343e-01,6.93259224295616149902e-01,NULL,NULL,4,NULL,NULL,NULL,NULL,NULL,NULL,NULL,NULL,NULL,NULL,NULL,NULL);
INSERT INTO "measurements" VALUES(21,1,1,'matched',1.0,2,NULL,1,2,4,0,3,0,3,0.190253097563982,4.51417784206569194793e-02,-8.83324090391397476196e-02,0.126064270734787,5.68932080268859863281e+00,2.60469794273376464843e-01,7.85505235195159912109e-01,NULL,NULL,4,NULL,NULL,NULL,NULL,NULL,NULL,NULL,NULL,NULL,NULL,NULL,NULL);
INSERT INTO "measurements" VALUES(22,1,1,'matched',1.0,2,NULL,2,0,4,0,4,0,4,1.73418812453746795654e-01,4.17509851977229118347e-02,3.00340048968791961669e-01,7.13588595390319824218e-02,5.6660366058349609375e+00,2.08253145217895507812e-01,7.284854203462600708e-01,NULL,NULL,4,NULL,NULL,NULL,NULL,NULL,NULL,NULL,NULL,NULL,NULL,NULL,NULL);
INSERT INTO "measurements" VALUES(23,1,1,'matched',1.0,2,NULL,2,1,4,0,1,0,1,2.0102637261152267456e-01,4.79114726185798645019e-02,2.44415327906608581542e-01,-5.98570615053176879882e-01,7.07837331295013427734e+00,2.66411185264587402343e-01,6.43365502357482910156e-01,NULL,NULL,4,NULL,NULL,NULL,NULL,NULL,NULL,NULL,NULL,NULL,NULL,NULL,NULL);
INSERT INTO "measurements" VALUES(24,1,1,'matched',1.0,2,NULL,2,2,4,0,2,0,2,6.54275659471750259399e-02,1.61643128376454114913e-02,0.101407490670681,-2.81397551298141479492e-01,5.68932080268859863281e+00,2.60469794273376464843e-01,4.77307714521884918212e-01,NULL,NULL,4,NULL,NULL,NULL,NULL,NULL,NULL,NULL,NULL,NULL,NULL,NULL,NULL);
INSERT INTO "measurements" VALUES(25,3,2,'bypass',NULL,NULL,NULL,1,1,1,0,0,0,0,4.02762302675885308644e-11,1.01630535584429360085e-11,-5.62801361083984375e-02,5.62801361083984375e-02,1.75061340332031250004e+01,1.75061340332031250004e+01,7.97385931015014648437e-01,3.93873542547225952148e-01,2.92264133691787719726e-01,5,0.0,0.0,0.0,0.0,9.13703560829162597656e-01,NULL,NULL,NULL,NULL,NULL,NULL,NULL);
INSERT INTO "measurements" VALUES(26,3,2,'bypass',NULL,NULL,NULL,1,0,1,0,0,0,0,9.26935896277427673339e-02,2.5170668959617614746e-02,2.26930022239685058593e-01,-3.813266754150390625e-02,7.25936830043792724609e-01,2.432689666748046875e-01,7.17711150646209716796e-01,3.02326440811157226562e-01,2.53595679998397827148e-01,5,1.0,1.0,1.0,1.0,8.60928297042846679687e-01,NULL,NULL,NULL,NULL,NULL,NULL,NULL);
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
INSERT INTO "requests" VALUES(1,1,'bypass',NULL,NULL,1,NULL);
INSERT INTO "requests" VALUES(1,1,'bypass',NULL,NULL,2,NULL);
INSERT INTO "requests" VALUES(2,1,'bypass',NULL,NULL,1,NULL);
INSERT INTO "requests" VALUES(2,1,'bypass',NULL,NULL,2,NULL);
INSERT INTO "requests" VALUES(1,1,'matched',1.0,2,1,NULL);
INSERT INTO "requests" VALUES(1,1,'matched',1.0,2,2,NULL);
INSERT INTO "requests" VALUES(2,1,'matched',1.0,1,1,NULL);
INSERT INTO "requests" VALUES(2,1,'matched',1.0,1,2,NULL);
INSERT INTO "requests" VALUES(3,2,'bypass',NULL,NULL,1,NULL);
CREATE TABLE token_values (
    -- Per-token values of a measurement: for perturbations, and for eval with --per-token.
    measurement_id INTEGER PRIMARY KEY REFERENCES measurements ON DELETE CASCADE,
    fields TEXT NOT NULL,  -- JSON array of names
    data BLOB NOT NULL     -- little-endian float32, [field, position], excluded positions too
) STRICT;
INSERT INTO "token_values" VALUES(1,'["r_nat", "disagreement", "kl", "js", "nll_change", "margin_loss", "intact_nll", "intact_margin"]',X'C63E033FC63E033FF74A1F3F1DFD1E3F00000000000000000000803F0000803FECFC703DECFC703DF3A5933D7174D23D2E016C3C2C016C3CBEB6913C28EFCF3C9CC033BE58CE8ABEE4C4FABE9017963E0C61E6BEF460E6BE8868CD3E3072003F1A8AA3407713BE404E25B940D17DBA40645D973E6C5D973E709C373EC0BC7F3D');
INSERT INTO "token_values" VALUES(2,'["r_nat", "disagreement", "kl", "js", "nll_change", "margin_loss", "intact_nll", "intact_margin"]',X'E1EB363FBC9B143F02A9633F20B5163F0000803F0000803F0000803F0000803FEA58633E7847003E41D4AE3E26C8D03DEFB0543DA802F93C2012A03D998BCA3CAE9844BFEC0A1EBEF7A4FDBF50D64CBE5A6CA23F2EED893F9AC6443FA898523E12E8E04089F6DA4046D4E5404255E840C0F3003EC0DB283D548D4E3FC0B0BB3D');
INSERT INTO "token_values" VALUES(3,'["r_nat", "disagreement", "kl", "js", "nll_change", "margin_loss", "intact_nll", "intact_margin"]',X'771A353F6F855B3F82D33A3F14E8583F0000803F0000803F0000803F0000803F1C7A893EEEBF043FA9D2923EE9B8D43E76E97E3D5960F03D54DA893D0CA9C23D14CC4DBDD064E23F5E00CABEBD2716BF95A2F63F20A1CDBC7A16D53E24C04ABF4DC9C1402BF78B40541FAD40DE5BDD40D8D1353E36A8153FE0A9213EA08BF93D');
INSERT INTO "token_values" VALUES(4,'["r_nat", "disagreement", "kl", "js", "nll_change", "margin_loss", "intact_nll", "intact_margin"]',X'13DC2D3F12DC2D3F1C234F3FD41C3F3F0000803F0000803F0000803F0000803F79E0393E7DE0393E0F79653EC44A3E3E92E3313D94E3313D15615B3D8F06373D667CA93E8132B43ED7A1C83E68733B3EA0BECC3DC0BECC3DA8E2703E003AB0BD1A8AA3407713BE404E25B940D17DBA40645D973E6C5D973E709C373EC0BC7F3D');
INSERT INTO "token_values" VALUES(5,'["r_nat", "disagreement", "kl", "js", "nll_change", "margin_loss", "intact_nll", "intact_margin"]',X'20A6053F2F02253FF680403F23A5273F0000000000000000000000000000803F5848BE3DC2606A3ECC04A33ECFE4833E260CB83C04BE603D62E5953D4AF87F3D9C4B753FB8E2D13EC68C49BF20C7BF3E30D92CBED1ECFDBF28E7533E4010C9BE12E8E04089F6DA4046D4E5404255E840C0F3003EC0DB283D548D4E3FC0B0BB3D');
INSERT INTO "token_values" VALUES(6,'["r_nat", "disagreement", "kl", "js", "nll_change", "margin_loss", "intact_nll", "intact_margin"]',X'C97BDC3EF16FE23E08200B3FEB5AFC3E00000000000000000000803F0000803F7713853D40BCA53D9FB0DD3DBA64CB3DC506833C01FFA43CA157DA3C0200C63C4D9DAA3E24F68CBE88C9643F0C10C0BE666D30BFC8D1C8BE3026A03D70C368BE4DC9C1402BF78B40541FAD40DE5BDD40D8D1353E36A8153FE0A9213EA08BF93D');
INSERT INTO "token_values" VALUES(7,'["r_nat", "disagreement", "kl", "js", "nll_change", "margin_loss", "intact_nll", "intact_margin"]',X'F5BB1C3FF5BB1C3F7C9B3B3F2D613B3F00000000000000000000803F0000803F3740093E3C40093E433A483EA822503E1C9D063D1F9D063DB4253E3D6467453D146F90BEF4D133BEEDB9E0BE206165BE70920ABE50920ABEEE35363FB28A813F6A71E6408B0EA740D312B64030A0A94070E2AA3E78E2AA3E70B66D3E4CA6153F');
INSERT INTO "token_values" VALUES(8,'["r_nat", "disagreement", "kl", "js", "nll_change", "margin_loss", "intact_nll", "intact_margin"]',X'40F92D3F1A58563FF1A03F3F28CF2B3F000000000000803F000000000000803F07427B3EAF8B293F6C98B33E67AC7C3E7878693DE0BB0E3EAC32A93DDC6E6C3D67F20F3E80A4A43EF6C6CB3F7C44083F0B60BEBF523C0840800A29BF9A5A853F8F80B9408934CB40F35F6B40E0AF9740007D893D80797F3E50241B3E4095673D');
INSERT INTO "token_values" VALUES(9,'["r_nat", "disagreement", "kl", "js", "nll_change", "margin_loss", "intact_nll", "intact_margin"]',X'5A29233F4C9EFF3E16D7ED3EBA69383F0000803F000000000000000000000000DC890B3E4C87873DB8AB773D70B1E03DC231053D9B01833CA3176D3CDFE9D53CFED254BF34221B3EA07F073C00543DBD2ADFA23F80DE3E3DAA7809BF20A09FBFC2D5E4400BF6AE409627C740F5ED964000E59B3C00ED943E7CBA9E3E0043863E');
INSERT INTO "token_values" VALUES(10,'["r_nat", "disagreement", "kl", "js", "nll_change", "margin_loss", "intact_nll", "intact_margin"]',X'B6A0203FB5A0203F5552423F4F74493F000000000000000000000000000000002A1F093E261F093E571D403EF3A14D3EEE27093DED27093D26FB3F3D3DB94B3D2A00263F9073FFBDD8F0623DBC115E3F40024A3D40014A3D50DC493EF077513E6A71E6408B0EA740D312B64030A0A94070E2AA3E78E2AA3E70B66D3E4CA6153F');
INSERT INTO "token_values" VALUES(11,'["r_nat", "disagreement", "kl", "js", "nll_change", "margin_loss", "intact_nll", "intact_margin"]',X'DE400F3FF0A2193FCE4B3A3F41C2123F0000803F00000000000000000000803F1702653E24AE4E3E6B91203EE03EDE3D4497533D1024403D0BC2163D96F8D63CB61AE1BD61C42EBFD466C03FC939253F867F0240CCB1D5BF823790BFDE053B3F8F80B9408934CB40F35F6B40E0AF9740007D893D80797F3E50241B3E4095673D');
INSERT INTO "token_values" VALUES(12,'["r_nat", "disagreement", "kl", "js", "nll_change", "margin_loss", "intact_nll", "intact_margin"]',X'DEF3EE3E6B46CE3E42EDD23E1926DA3E000000000000803F0000803F0000803FD82E643D15F2853D1F49903D82868C3D080B623C413D863C6E17903C58F58A3C9064C3BD8F3BB13EE4855C3EFC20B7BEF405B8BE1C0FFC3E24A59C3EF0A8503FC2D5E4400BF6AE409627C740F5ED964000E59B3C00ED943E7CBA9E3E0043863E');
INSERT INTO "token_values" VALUES(13,'["excluded", "r_nat", "r_target", "r_exec", "r_after_2", "r_after_3", "r_final", "js"]',X'00000000000000000000000000000000F5BB1C3FF5BB1C3F7C9B3B3F2D613B3FC63E033FC63E033FF74A1F3F1DFD1E3FC63E033FC63E033FF64A1F3F1DFD1E3F9121EC3E9421EC3E9AD40A3FFF380B3FDE03033FE003033F4520193F99F01A3F4BC0073F4DC0073F508C203F4A46223FBA64B53CBE64B53CB63E053D34AB083D');
INSERT INTO "token_values" VALUES(14,'["excluded", "r_nat", "r_target", "r_exec", "r_after_2", "r_after_3", "r_final", "js"]',X'0000000000000000000000000000000040F92D3F1A58563FF1A03F3F28CF2B3F40F92D3FBC9B143FF1A03F3F20B5163F40F92D3FBC9B143FF1A03F3F21B5163F294A603FB180593F73335B3FD210113F3D9E5C3F3288A43F136F903F35A5333F42725C3FDD38A13FEC4D8B3F51B6413F7878693DAE09003E18EBAB3DACCC383D');
INSERT INTO "token_values" VALUES(15,'["excluded", "r_nat", "r_target", "r_exec", "r_after_2", "r_after_3", "r_final", "js"]',X'000000000000000000000000000000005A29233F4C9EFF3E16D7ED3EBA69383F5A29233F4C9EFF3E16D7ED3EBA69383F5A29233F4C9EFF3E16D7ED3EBA69383F0EBC233FB7910E3F59B9063F736F393FFE71233F909BFB3EECCDDC3E5E1C103F1CA82B3FE040003F9F2EE13EFD77163FC231053D9B01833CA3176D3CDFE9D53C');
INSERT INTO "token_values" VALUES(16,'["excluded", "r_nat", "r_target", "r_exec", "r_after_3", "r_final", "js"]',X'00000000000000000000000000000000B6A0203FB5A0203F5552423F4F74493FB6A0203FB5A0203F5552423FD41C3F3FB6A0203FB5A0203F5552423FD51C3F3F22F5173F21F5173F999C333FEF2F333F9B941F3F9A941F3F2F28413FE56A413FEE27093DED27093D26FB3F3D5B2F363D');
INSERT INTO "token_values" VALUES(17,'["excluded", "r_nat", "r_target", "r_exec", "r_after_3", "r_final", "js"]',X'00000000000000000000000000000000DE400F3FF0A2193FCE4B3A3F41C2123F20A6053FF0A2193FCE4B3A3F41C2123F20A6053FF0A2193FCE4B3A3F41C2123F3F6D193FEF572F3FC52A163F79060E3F047A213FE50A343FAF0A1C3FF1A0133F0011383DB6FA3D3D9530163D2820D63C');
INSERT INTO "token_values" VALUES(18,'["excluded", "r_nat", "r_target", "r_exec", "r_after_3", "r_final", "js"]',X'00000000000000000000000000000000DEF3EE3E6B46CE3E42EDD23E1926DA3EC97BDC3E6B46CE3E42EDD23E1926DA3EC97BDC3E6B46CE3E42EDD23E1926DA3EB0A9BC3E9FFABC3E27DAC73E8803CC3ECF5DBA3EC8B7BF3E1CA1CB3EEEB4CE3EB5AE3D3CB19B853C98C08F3CF8218B3C');
INSERT INTO "token_values" VALUES(19,'["excluded", "r_nat", "r_target", "r_exec", "r_after_2", "r_after_3", "r_final", "js"]',X'00000000000000000000000000000000C63E033FC63E033FF74A1F3F1DFD1E3FC63E033FC63E033FF74A1F3F1DFD1E3FC63E033FC63E033FF74A1F3F1DFD1E3FF630E43EF630E43E3B08F93E22C40F3F18D0CF3E18D0CF3EE2EDEC3EF3D30C3FFB6BD43EFB6BD43E722DF03E9016113F2E016C3C2C016C3CBEB6913C28EFCF3C');
INSERT INTO "token_values" VALUES(20,'["excluded", "r_nat", "r_target", "r_exec", "r_after_2", "r_after_3", "r_final", "js"]',X'00000000000000000000000000000000E1EB363FBC9B143F02A9633F20B5163F40F92D3FBC9B143FF1A03F3F20B5163F41F92D3FBC9B143FF1A03F3F20B5163F26CB393FFB54213FE8B2543F72DE143FBAEC3D3F4FAC1C3F79D2573FC515183FFC9E473F99BE173F6CFA623FBEDBFF3E2A3A433D4C5DF13CD4CB823D70EFC43C');
INSERT INTO "token_values" VALUES(21,'["excluded", "r_nat", "r_target", "r_exec", "r_after_2", "r_after_3", "r_final", "js"]',X'00000000000000000000000000000000771A353F6F855B3F82D33A3F14E8583F5A29233F4C9EFF3E16D7ED3EBA69383F5B29233F4A9EFF3E17D7ED3EBB69383F08CE2A3F9E400F3F6220113F91C3563F5B30443F1BBC273FC7400C3FE73F5C3FCABE4A3FB8452D3F1B100F3FD737713F4CB65B3DDBEE0D3D3DC1C73C490A8B3D');
INSERT INTO "token_values" VALUES(22,'["excluded", "r_nat", "r_target", "r_exec", "r_after_3", "r_final", "js"]',X'0000000000000000000000000000000013DC2D3F12DC2D3F1C234F3FD41C3F3FB6A0203FB5A0203F5552423FD41C3F3FB6A0203FB6A0203F5452423FD41C3F3F32E42E3F33E42E3F8B88393F51102C3F6DCA2F3F6CCA2F3FDDEF433F8B78333F12C11C3D12C11C3D9963413D9626313D');
INSERT INTO "token_values" VALUES(23,'["excluded", "r_nat", "r_target", "r_exec", "r_after_3", "r_final", "js"]',X'0000000000000000000000000000000020A6053F2F02253FF680403F23A5273F20A6053FF0A2193FCE4B3A3F41C2123F20A6053FF0A2193FCD4B3A3F41C2123F3C7B043FBCCC303F4074643FF78D353FEBD6063FD7653E3F3F917D3F0F55443F260CB83C7C45493D07C28A3DAB2B563D');
INSERT INTO "token_values" VALUES(24,'["excluded", "r_nat", "r_target", "r_exec", "r_after_3", "r_final", "js"]',X'00000000000000000000000000000000C97BDC3EF16FE23E08200B3FEB5AFC3EC97BDC3E6B46CE3E42EDD23E1926DA3EC97BDC3E6B46CE3E44EDD23E1A26DA3E8DC5E63E4D6CD43E6921CA3E24A3DC3E4CD2E13E3F4DD93ED3D3C83E3D56E13EC506833CC037893C0FE0643C89FD923C');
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
INSERT INTO "trajectories" VALUES(1,'run',4,'float32',NULL,32,0,'[]');
INSERT INTO "trajectories" VALUES(2,'tasks',3,'float32',NULL,3,0,'[]');
CREATE TABLE update_sizes (
    -- Per-token sizes of the intact pass, from which a pair's common target is set.
    checkpoint_id INTEGER NOT NULL REFERENCES checkpoints ON DELETE CASCADE,
    context_id INTEGER NOT NULL REFERENCES contexts ON DELETE CASCADE,
    window INTEGER NOT NULL,
    data BLOB NOT NULL,  -- little-endian float32, [(r_nat, RMS(h+)), block, input position]
    PRIMARY KEY (checkpoint_id, context_id, window)
) STRICT;
INSERT INTO "update_sizes" VALUES(1,1,0,X'884D7F3F884D7F3F2BBE843F6A90833FC63E033FC63E033FF74A1F3F1DFD1E3F13DC2D3F12DC2D3F1C234F3FD41C3F3F7D11013F7C11013F78F4F63E62F4F63E0408713F0408713FD99D113F76E90E3FCAF4913FCBF4913F3D405E3F57FC673F69C8B63F69C8B63FE8ACAC3FFF1D9E3FA6E5C33FA5E5C33FA69DB83F5600B53F');
INSERT INTO "update_sizes" VALUES(1,1,1,X'ACE97A3F677A793F76A67C3FF0DE733FE1EB363FBC9B143F02A9633F20B5163F20A6053F2F02253FF680403F23A5273FFFA3CB3E89C9153FCD600C3F939B143FE12E703F8B4D533F33581D3F96FA1B3F977F933FCA1D633F44DD4B3F6FF1373F689AC03FCFB5A23F63EB8C3FDCF98A3F3803E43F7706B43F0FBBA63FD6BF913F');
INSERT INTO "update_sizes" VALUES(1,1,2,X'AE66763FAFF7803F1EA87C3F2FAA7B3F771A353F6F855B3F82D33A3F14E8583FC97BDC3EF16FE23E08200B3FEB5AFC3E90BAFE3E175CDB3EF9CA0E3FA42AF43E44C6793FE7B92E3F023D353F1E5D273F41B0B63FE77E8B3FBDC28C3F2B83943F96F0BB3F3DAEA83F28869E3F9DC3AA3F3100CE3F27AAC93FD5E3CA3F3143CA3F');
INSERT INTO "update_sizes" VALUES(2,1,0,X'A366733FA266733F70DF783F41F8743FF5BB1C3FF5BB1C3F7C9B3B3F2D613B3FB6A0203FB5A0203F5552423F4F74493FE8A6D23EE7A6D23E8F48DB3ED44BD33EFC12833FFC12833F4B1C393F1D1D323FBA5EB43FBA5EB43F378F863FF7DC813FC9E9F43FC8E9F43F6165D03F0E65CF3FA5D50840A4D5084055B5F03FB4C0EF3F');
INSERT INTO "update_sizes" VALUES(2,1,1,X'34F17C3F9A8C803FF015713F0D12773F40F92D3F1A58563FF1A03F3F28CF2B3FDE400F3FF0A2193FCE4B3A3F41C2123F5EA6093F65432B3FCF9C143FABD0083F76F0653FB3EB2C3F6678F63E268D113F5AC78B3FF4CC803F195F443F23B9763FA7E49F3F3AFB863FBC90643FFADEA73FCCE9923FC1CD663F49CB8D3F18BFD53F');
INSERT INTO "update_sizes" VALUES(2,1,2,X'8C51803F04CE7C3F6575813FEA2F6F3F5A29233F4C9EFF3E16D7ED3EBA69383FDEF3EE3E6B46CE3E42EDD23E1926DA3E5544FE3E3A0FF03EF2F6EE3E0DAC0F3F9911693FEFEE9F3F5DA3A23F330A6A3FC321B93F6607CF3F14AAC03F7D06A53F0D4CFB3FB465F43F0871E43F7717D03F34750B40DC480440C80AF33F371AE23F');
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
INSERT INTO "windows" VALUES(1,0,11,0,3705,X'4D0000004D0000004E0000004E000000DC000000',NULL);
INSERT INTO "windows" VALUES(1,1,11,1,11249,X'DC00000040000000540000004000000044000000',NULL);
INSERT INTO "windows" VALUES(1,2,11,2,19727,X'5100000053000000DC0000004E00000043000000',NULL);
INSERT INTO "windows" VALUES(2,0,11,0,1,X'53000000DC00000040000000480000005300000040000000DC0000004E00000053000000DC0000004E000000DC0000004D0000004E00000048000000DC0000005300000048000000DC000000400000004400000040000000DC0000005600000053000000DC00000040000000480000005300000040000000DC0000004E00000053000000DC0000004E000000DC0000004D0000004E00000048000000DC0000005300000048000000DC000000400000004400000040000000DC0000005700000053000000DC00000040000000480000005300000040000000DC0000004E00000053000000DC0000004E000000DC0000004D0000004E00000048000000DC0000005300000048000000DC000000400000004400000040000000DC00000058000000','{"lengths": [24, 24, 24], "scored": [[21, 22], [21, 22], [21, 22]], "gold": [0], "characters": [1, 1, 1]}');
INSERT INTO "windows" VALUES(2,1,11,1,2,X'44000000480000005300000053000000DC0000005300000053000000DC000000400000004400000048000000DC0000004D0000004D000000DC0000004D0000004E0000004E00000053000000DC0000004D00000040000000DC000000440000004D0000004D000000DC000000480000005600000044000000480000005300000053000000DC0000005300000053000000DC000000400000004400000048000000DC0000004D0000004D000000DC0000004D0000004E0000004E00000053000000DC0000004E000000DC00000053000000530000004D0000005700000044000000480000005300000053000000DC0000005300000053000000DC000000400000004400000048000000DC0000004D0000004D000000DC0000004D0000004E0000004E00000053000000DC000000530000004D0000005800000044000000480000005300000053000000DC0000005300000053000000DC000000400000004400000048000000DC0000004D0000004D000000DC0000004D0000004E0000004E00000053000000DC000000440000004D0000004D0000004D000000DC000000440000004E000000480000004E000000DC0000004D0000004E00000059000000','{"lengths": [29, 26, 23, 33], "scored": [[18, 19, 20, 21, 22, 23, 24, 25, 26, 27], [18, 19, 20, 21, 22, 23, 24], [18, 19, 20, 21], [18, 19, 20, 21, 22, 23, 24, 25, 26, 27, 28, 29, 30, 31]], "gold": [1], "characters": [9, 6, 3, 13]}');
CREATE UNIQUE INDEX measurement_identity ON measurements (
    -- NULLs in a unique key would allow duplicates.
    checkpoint_id, context_id, intervention, coalesce(setting, -1), coalesce(partner_id, -1),
    coalesce(dropped, ''), block, coalesce(window, -1)
);
CREATE UNIQUE INDEX request_identity ON requests (
    checkpoint_id, context_id, intervention, coalesce(setting, -1), coalesce(partner_id, -1), block,
    coalesce(dropped, '')
);
CREATE UNIQUE INDEX analysis_identity ON analyses (
    name, coalesce(trajectory_id, -1), metric, intervention
);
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
DELETE FROM "sqlite_sequence";
INSERT INTO "sqlite_sequence" VALUES('trajectories',2);
INSERT INTO "sqlite_sequence" VALUES('contexts',2);
INSERT INTO "sqlite_sequence" VALUES('checkpoints',3);
INSERT INTO "sqlite_sequence" VALUES('executions',5);
INSERT INTO "sqlite_sequence" VALUES('measurements',26);
INSERT INTO "sqlite_sequence" VALUES('analyses',1);
INSERT INTO "sqlite_sequence" VALUES('estimates',16);
COMMIT;
