//! What the man pages say besides the options.

/// A term and what it means.
type ManEntry = (&'static str, &'static str);

/// What a command's page says besides its options.
pub(super) struct ManPage {
    /// Empty for the program itself.
    pub command: &'static str,
    /// What may follow it. A generated synopsis lists every option, and none of their values.
    pub forms: &'static [&'static str],
    pub paragraphs: &'static [&'static str],
    pub exit_codes: &'static [ManEntry],
    pub files: &'static [ManEntry],
    pub examples: &'static [ManEntry],
}

const WHOLE: ManEntry = ("0", "The session was written whole.");
const FAILED: ManEntry = ("1", "An error, such as a directory that cannot be written.");
const USAGE: ManEntry = ("2", "Wrong usage.");
const NO_TARGET: ManEntry = ("5", "No such process or container.");
const READ: &[ManEntry] =
    &[("0", "Done, whatever the findings."), FAILED, USAGE, ("5", "Nothing to read.")];
const UNDER_LOAD: &[ManEntry] = &[
    ("0", "The load was sent, and each --slo was kept."),
    ("1", "The server died, stalled or never got ready, or another error."),
    USAGE,
    ("3", "No request succeeded."),
    ("4", "A case missed an --slo."),
    ("5", "No such command or process, or a bad file of prompts or arrivals."),
];
const SESSION: ManEntry = (
    "stormlog-out/observe/SESSION/",
    "A session's journal, status.json and report.json, unless --out names another directory.",
);

pub(super) const PAGES: &[ManPage] = &[
    ManPage {
        command: "",
        forms: &["--pid PID [OPTIONS]", "--container ID [OPTIONS]", "COMMAND ..."],
        paragraphs: &[
            "Records a job's CUDA, HIP and NCCL calls, its memory, page faults and IO, and the \
             readings of its GPUs, with no change to the job. It then says which line leaks, why \
             memory ran out, what limits each phase, which rank is slow and where a hung job is.",
            "Without a command, it observes running processes and their descendants until all \
             have exited, --duration ends, or SIGINT, SIGTERM, SIGHUP or SIGQUIT comes. Probes \
             need root, or CAP_BPF and CAP_PERFMON. Without them only polled sources are read.",
        ],
        exit_codes: &[WHOLE, FAILED, USAGE, NO_TARGET],
        files: &[SESSION],
        examples: &[("sudo stormlog-observe --pid 4100 --duration 60s", "Observe for a minute.")],
    },
    ManPage {
        command: "run",
        forms: &["[OPTIONS] -- CMD..."],
        paragraphs: &[
            "The command keeps standard input and output, and the summary goes to standard error. \
             Under sudo it has the user and the environment of whoever called sudo, who also owns \
             the session. It gets each signal once. It can append phase names to the file in STORMLOG_MARKERS.",
        ],
        exit_codes: &[
            (
                "any",
                "The command's own, or 128 plus its signal. The rest mean that it never started.",
            ),
            FAILED,
            USAGE,
            ("5", "No such command, or no such path for --cold-start."),
            ("130", "Interrupted."),
        ],
        files: &[SESSION],
        examples: &[(
            "sudo stormlog-observe run -- python train.py",
            "Observe a training run, in the environment that is active.",
        )],
    },
    ManPage {
        command: "agent",
        forms: &["[--config FILE] [OPTIONS]"],
        paragraphs: &[
            "Finds the processes that use a GPU library, now or later, groups them into jobs, and \
             keeps a session for each. Only root and the job's owner can read it.",
            "SIGHUP reads the configuration again. SIGTERM ends every session whole, and stops \
             the agent. The jobs go on in either case.",
        ],
        exit_codes: &[
            ("0", "Stopped by a signal."),
            ("1", "An error, such as an unwritable directory or an address in use."),
            USAGE,
            ("5", "The configuration is missing or wrong."),
        ],
        files: &[
            ("/etc/stormlog-observe/config.toml", "The service's configuration."),
            (
                "/var/lib/stormlog-observe/",
                "The service's sessions. Purging the package keeps them.",
            ),
            ("stormlog-observe.service", "The systemd unit. Change it with systemctl edit."),
        ],
        examples: &[
            ("sudo stormlog-observe agent --dry-run", "List what would be observed."),
            ("sudo systemctl reload stormlog-observe", "Apply a changed configuration."),
        ],
    },
    ManPage {
        command: "check",
        forms: &["[OPTIONS]"],
        paragraphs: &[
            "Tries eBPF, each polled source and the output directory with the caller's rights, \
             and observes no job.",
        ],
        exit_codes: &[("0", "The check ran, whatever it found."), USAGE],
        files: &[("/sys/kernel/btf/vmlinux", "The kernel's types, which the probes need.")],
        examples: &[("sudo stormlog-observe check", "See what root can measure.")],
    },
    ManPage {
        command: "analyze",
        forms: &["[OPTIONS] [DIR...]"],
        paragraphs: &[
            "Reads only the session's files, so it needs no root, no GPU and not the same machine. \
             The session may be running, or cut short. Stormlog's sinks, exports and bundles are read \
             too, by this command and by report, top, query, export and anonymize.",
        ],
        exit_codes: &[
            ("0", "No finding reaches --fail-on."),
            ("1", "An error, such as a file that cannot be read."),
            USAGE,
            ("3", "A finding reaches --fail-on."),
            ("5", "No such directory or session."),
        ],
        files: &[("DIR/observe/SESSION/", "The session's journal.")],
        examples: &[(
            "stormlog-observe analyze /var/lib/stormlog-observe",
            "Print the newest session that the agent has kept for you.",
        )],
    },
    ManPage {
        command: "report",
        forms: &["[OPTIONS] [DIR...]"],
        paragraphs: &["The page needs no network. run leaves one in the session's folder."],
        exit_codes: READ,
        files: &[],
        examples: &[("stormlog-observe report stormlog-out --out run.html", "The newest session.")],
    },
    ManPage {
        command: "top",
        forms: &["[DIR]", "--pid PID [OPTIONS]"],
        paragraphs: &["Arrows change the view and scroll, r goes through the ranks, and q quits."],
        exit_codes: READ,
        files: &[],
        examples: &[("sudo stormlog-observe top --pid 4100", "Watch a job, and keep its session.")],
    },
    ManPage {
        command: "query",
        forms: &["sessions|events|summary|ooms|kernels [OPTIONS] [DIR...]"],
        paragraphs: &[
            "Covers every session unless --session names one. --since, --until, --rank and --kind \
             choose rows, and --json or --csv prints them for programs.",
        ],
        exit_codes: READ,
        files: &[],
        examples: &[("stormlog-observe query summary --group-by rank", "Ranks side by side.")],
    },
    ManPage {
        command: "export",
        forms: &["--format FORMAT --out PATH [OPTIONS] [DIR...]"],
        paragraphs: &["The same input gives the same bytes."],
        exit_codes: READ,
        files: &[],
        examples: &[("stormlog-observe export --format figure --out memory", "For a paper.")],
    },
    ManPage {
        command: "anonymize",
        forms: &["--out DIR [OPTIONS] [DIR...]"],
        paragraphs: &[
            "The copy gives the same findings. Files, functions and phases keep their own names.",
        ],
        exit_codes: READ,
        files: &[],
        examples: &[(
            "stormlog-observe anonymize stormlog-out --out public",
            "Copy every session.",
        )],
    },
    ManPage {
        command: "diagnose",
        forms: &["--pid PID [OPTIONS]", "--container ID [OPTIONS]"],
        paragraphs: &["Shows where each thread of a hung job is, without stopping or waking it."],
        exit_codes: &[("0", "No finding."), FAILED, USAGE, ("3", "There is a finding."), NO_TARGET],
        files: &[SESSION],
        examples: &[("sudo stormlog-observe diagnose --pid 4100", "See where each rank waits.")],
    },
    ManPage {
        command: "serve",
        forms: &["[OPTIONS] -- CMD..."],
        paragraphs: &[
            "Finds the server's port, waits until it answers, and sends Chat Completions over a \
             matrix of cases. It then ends the server and its descendants, and prints each case's \
             latencies beside what limited the server. It knows llama-server, vLLM, SGLang, TGI \
             and Ollama, also under docker run or podman run. Keys, prompts and responses are \
             never stored.",
        ],
        exit_codes: UNDER_LOAD,
        files: &[SESSION],
        examples: &[(
            "sudo stormlog-observe serve --concurrency 1,4,8 -- llama-server -m model.gguf --metrics",
            "Find where latency bends.",
        )],
    },
    ManPage {
        command: "load",
        forms: &["--url URL [--pid PID] [OPTIONS]"],
        paragraphs: &["Sends the load of serve to a server that is up, and leaves it running."],
        exit_codes: UNDER_LOAD,
        files: &[SESSION],
        examples: &[(
            "stormlog-observe load --url localhost:8000 --arrival poisson:2,4 --slo ttft_p95=500ms",
            "Hold the first token to half a second at two rates.",
        )],
    },
    ManPage {
        command: "compare",
        forms: &[
            "--a CMD --b CMD [OPTIONS]",
            "--cases FILE [OPTIONS]",
            "--a-sessions DIR --b-sessions DIR",
        ],
        paragraphs: &[
            "Runs both commands in turn, and judges speed, device and host memory, load time and \
             energy together. A difference counts only if the runs do not overlap and it passes \
             the noise floor. What looks worse is run again.",
        ],
        exit_codes: &[
            ("0", "Nothing is worse."),
            ("1", "A command failed, or another error."),
            USAGE,
            ("4", "Something is worse."),
            ("5", "The runs cannot be compared."),
        ],
        files: &[SESSION],
        examples: &[(
            "sudo stormlog-observe compare --a 'python old.py' --b 'python new.py'",
            "Five runs of each.",
        )],
    },
    ManPage {
        command: "completions",
        forms: &["SHELL"],
        paragraphs: &["The packages install the scripts for bash, zsh and fish."],
        exit_codes: &[("0", "The script was printed."), USAGE],
        files: &[],
        examples: &[("source <(stormlog-observe completions bash)", "Complete in this shell.")],
    },
];
