//! What is particular to each engine: how it is known, its metrics and its log.

use std::sync::LazyLock;

use observer_model::EngineSample;
use regex::Regex;

#[derive(Debug, PartialEq)]
pub struct Engine {
    pub name: &'static str,
    /// What names it in the words of a command, or in the name of an image.
    commands: &'static [&'static str],
    /// The `owned_by` in its list of models.
    owner: &'static str,
    metric_prefix: &'static str,
    /// Set if it also listens on ports of its own, which must not be sent HTTP.
    pub port: Option<u16>,
    /// Whether it can be told to write all of `max_tokens`.
    pub(super) ignores_eos: bool,
}

const ENGINES: [Engine; 5] = [
    Engine {
        name: "llama-server",
        commands: &["llama-server", "llama.cpp"],
        owner: "llamacpp",
        metric_prefix: "llamacpp:",
        port: None,
        ignores_eos: true,
    },
    Engine {
        name: "vllm",
        commands: &["vllm"],
        owner: "vllm",
        metric_prefix: "vllm:",
        port: Some(8000),
        ignores_eos: true,
    },
    Engine {
        name: "sglang",
        commands: &["sglang"],
        owner: "sglang",
        metric_prefix: "sglang:",
        port: Some(30000),
        ignores_eos: true,
    },
    Engine {
        name: "tgi",
        commands: &["text-generation-launcher", "text-generation-inference"],
        owner: "tgi",
        metric_prefix: "tgi_",
        port: Some(3000),
        ignores_eos: false,
    },
    Engine {
        name: "ollama",
        commands: &["ollama"],
        owner: "library",
        metric_prefix: "ollama_",
        port: None,
        ignores_eos: false,
    },
];

impl Engine {
    /// By the first word that names one: as a program, a Python module, or an image with its tag.
    pub fn of_command(words: &[String]) -> Option<&'static Self> {
        words.iter().flat_map(|argument| argument.split_whitespace()).find_map(|word| {
            let last = word.rsplit('/').next().unwrap_or(word);
            let names = |command: &&str| {
                last.strip_prefix(command)
                    .is_some_and(|rest| rest.is_empty() || rest.starts_with(['.', ':', '-']))
            };
            ENGINES.iter().find(|engine| engine.commands.iter().any(names))
        })
    }

    pub(super) fn of_answers(owner: Option<&str>, metrics: &str) -> Option<&'static Self> {
        ENGINES.iter().find(|engine| {
            owner == Some(engine.owner)
                || metrics.lines().any(|line| line.starts_with(engine.metric_prefix))
        })
    }
}

const RUNNING: [&str; 4] = [
    "vllm:num_requests_running",
    "sglang:num_running_reqs",
    "llamacpp:requests_processing",
    "tgi_batch_current_size",
];
const WAITING: [&str; 4] = [
    "vllm:num_requests_waiting",
    "sglang:num_queue_reqs",
    "llamacpp:requests_deferred",
    "tgi_queue_size",
];
/// Each goes from 0 to 1, whatever its name says.
const CACHE: [&str; 4] = [
    "vllm:kv_cache_usage_perc",
    "vllm:gpu_cache_usage_perc",
    "sglang:token_usage",
    "llamacpp:kv_cache_usage_ratio",
];
const HITS: [&str; 2] = ["vllm:prefix_cache_hits_total", "sglang:cached_tokens_total"];
const QUERIES: [&str; 2] = ["vllm:prefix_cache_queries_total", "sglang:prompt_tokens_total"];

/// `None` if the page has nothing that we know. Replicas are summed, and the fullest cache counts.
pub(super) fn sample(metrics: &str) -> Option<EngineSample> {
    let read = |names: &[&str], join: fn(f64, f64) -> f64| {
        names
            .iter()
            .find_map(|name| metrics.lines().filter_map(|line| value(line, name)).reduce(join))
    };
    let sum = |names| read(names, |a, b| a + b);
    let sample = EngineSample {
        running: sum(&RUNNING[..]),
        waiting: sum(&WAITING),
        cache_share: read(&CACHE, f64::max),
        prefix_hits: sum(&HITS),
        prefix_queries: sum(&QUERIES),
    };
    (sample != EngineSample::default()).then_some(sample)
}

fn value(line: &str, name: &str) -> Option<f64> {
    let rest = line.strip_prefix(name).filter(|rest| rest.starts_with(['{', ' ']))?;
    let figure = rest.rsplit('}').next()?.split_whitespace().next()?;
    figure.parse().ok().filter(|number| (0.0..1e18).contains(number))
}

/// A part, and the line that gives its size. `at` tells one buffer or worker from another.
const PARTS: [(&str, &str); 10] = [
    ("weights", r"(?<at>\S+) model buffer size = +SIZE"),
    ("kv_cache", r"(?<at>\S+) KV buffer size = +SIZE"),
    ("compute", r"(?<at>\S+) compute buffer size = +SIZE"),
    ("weights", r"(?:(?<at>pid=\d+).*)?Model loading took SIZE"),
    ("kv_cache", r"(?:(?<at>pid=\d+).*)?Available KV cache memory: SIZE"),
    ("graphs", r"(?:(?<at>pid=\d+).*)?Graph capturing finished in \d+ secs, took SIZE"),
    ("weights", r"(?<at>(?: [A-Z_]+\d+)*)\] Load weight end.*mem usage=SIZE"),
    ("kv_cache", r"(?<at>(?: [A-Z_]+\d+)*)\] KV Cache is allocated.* KV size: SIZE"),
    ("kv_cache", r"(?<at>(?: [A-Z_]+\d+)*)\] KV Cache is allocated.* (?<half>K) size: SIZE"),
    ("graphs", r"(?<at>(?: [A-Z_]+\d+)*)\] Capture cuda graph end.*mem usage=SIZE"),
];

/// The part that a line of the log tells of, where it is, and its bytes. SGLang's GB are GiB.
pub fn memory_part(line: &str) -> Option<(&'static str, String, u64)> {
    static PATTERNS: LazyLock<Vec<Regex>> = LazyLock::new(|| {
        let size = r"(?<size>[0-9.]+) ?(?<unit>[MG])i?B";
        PARTS
            .iter()
            .map(|part| Regex::new(&part.1.replace("SIZE", size)).expect("a constant"))
            .collect()
    });
    let (part, found) = PARTS
        .iter()
        .zip(&*PATTERNS)
        .find_map(|pattern| Some((pattern.0.0, pattern.1.captures(line)?)))?;
    let unit = if &found["unit"] == "G" { 1 << 30 } else { 1 << 20 };
    let halves = if found.name("half").is_some() { 2.0 } else { 1.0 };
    let bytes = found["size"].parse::<f64>().ok()? * f64::from(unit) * halves;
    Some((part, found.name("at").map_or("", |place| place.as_str()).into(), bytes as u64))
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;

    proptest! {
        #![proptest_config(observer_model::testing::seeded(256))]

        #[test]
        fn no_label_changes_a_metrics_value(label in "[a-z0-9 {},=]{0,12}", count in 0..1000u32) {
            let page = format!("vllm:num_requests_running{{model=\"{label}\"}} {count}\n");
            prop_assert_eq!(sample(&page).and_then(|sample| sample.running), Some(count.into()));
        }
    }

    #[test]
    fn an_engine_is_known_by_its_program_module_or_image() {
        for (command, name) in [
            ("/opt/bin/llama-server -m vllm.gguf", Some("llama-server")),
            ("python -m vllm.entrypoints.openai.api_server", Some("vllm")),
            ("docker run -p 80:80 vllm/vllm-openai:latest", Some("vllm")),
            ("python3 -m sglang.launch_server", Some("sglang")),
            ("podman run huggingface/text-generation-inference:3", Some("tgi")),
            ("ollama serve", Some("ollama")),
            ("/home/vllm/server.py --model vllms", None),
        ] {
            assert_eq!(
                Engine::of_command(&[command.into()]).map(|engine| engine.name),
                name,
                "{command}"
            );
        }
    }

    #[test]
    fn replicas_are_summed_and_longer_names_are_not_mistaken() {
        let page = "# TYPE vllm:num_requests_waiting gauge\n\
            vllm:num_requests_waiting{engine=\"0\",model_name=\"a} 9\"} 2.0\n\
            vllm:num_requests_waiting{engine=\"1\"} 3.0 1700000000\n\
            vllm:num_requests_waiting_by_reason{reason=\"x\"} 50\n\
            vllm:num_requests_running NaN\n\
            vllm:kv_cache_usage_perc{engine=\"0\"} 0.25\nvllm:kv_cache_usage_perc{engine=\"1\"} 0.5\n";
        let expected =
            EngineSample { waiting: Some(5.0), cache_share: Some(0.5), ..Default::default() };
        assert_eq!((sample(page), sample("up 1")), (Some(expected), None));
    }

    #[test]
    fn each_engines_log_gives_its_parts() {
        for (line, part, at, mib) in [
            (
                "load_tensors:        CUDA0 model buffer size =   258.00 MiB",
                "weights",
                "CUDA0",
                258,
            ),
            (
                "(Worker_TP1 pid=77) INFO [a.py:1] Model loading took 1.5 GiB and 2 seconds",
                "weights",
                "pid=77",
                1536,
            ),
            ("INFO 01-01 [b.py:2] Available KV cache memory: 2.00 GiB", "kv_cache", "", 2048),
            (
                "[2026-01-01 TP1 EP1] KV Cache is allocated. #tokens: 9, K size: 0.50 GB, V size: 0.50 GB",
                "kv_cache",
                " TP1 EP1",
                1024,
            ),
            (
                "[2026-01-01 TP0] Load weight end. avail mem=60.00 GB, mem usage=1.00 GB.",
                "weights",
                " TP0",
                1024,
            ),
        ] {
            assert_eq!(memory_part(line), Some((part, at.into(), mib << 20)), "{line}");
        }
    }
}
