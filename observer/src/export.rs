//! `export`: a session for other tools, and for papers.

use std::path::{Path, PathBuf};

use clap::ValueEnum;
use observer_analysis::Summary;
use observer_analysis::timeline::{Chart, Panel};
use observer_report::export;
use observer_report::export::{figure, perfetto, pprof};

use super::input::{Inputs, Stretch};
use super::output::{contents, spare_users_file, write_file};
use super::{Error, say};

/// Over three hours at the usual interval.
const COLUMNS: usize = 1 << 17;
const FIGURE_EXTENSIONS: [&str; 3] = ["pdf", "svg", "png"];

#[derive(Clone, Copy, PartialEq, ValueEnum)]
enum Format {
    /// A trace for ui.perfetto.dev
    Perfetto,
    /// Live memory by call stack
    Pprof,
    /// Every signal over time
    Csv,
    /// PATH.pdf, .svg and .png, with the data in .csv and a caption in .txt
    Figure,
}

#[derive(clap::Args)]
#[group(skip)]
pub(super) struct Arguments {
    #[command(flatten)]
    inputs: Inputs,
    #[arg(long, value_enum)]
    format: Format,
    /// The file to write
    #[arg(long, value_name = "PATH")]
    out: PathBuf,
    #[command(flatten)]
    stretch: Stretch,
    /// Only this rank and its GPUs. May repeat
    #[arg(long, value_delimiter = ',', value_name = "N")]
    rank: Vec<u32>,
    /// What a figure or CSV holds, such as memory,utilization [default: memory for a figure]
    #[arg(long, value_delimiter = ',', value_enum, value_name = "NAME")]
    panels: Vec<Panel>,
    /// A figure's width, in columns of a paper
    #[arg(long, value_enum, default_value = "single")]
    width: figure::Width,
}

pub(super) fn run(arguments: &Arguments) -> Result<u8, Error> {
    let Arguments { inputs, format, out, stretch, rank: ranks, panels, .. } = arguments;
    inputs.spare(out)?;
    let (picture, mut chart) = inputs.chart(*stretch, COLUMNS)?;
    let ranks: &[u32] = if chart.ranks().is_empty() && *ranks == [0] { &[] } else { ranks };
    if let Some(rank) = ranks.iter().find(|it| !chart.ranks().contains(it)) {
        return Err(Error::Input(format!("the session has no rank {rank}")));
    }
    if !ranks.is_empty() {
        chart.tracks.retain(|track| ranks.iter().any(|&it| track.is_of(Some(it))));
        chart.bands.retain(|it| it.rank.is_none_or(|it| ranks.contains(&it)));
        chart.stacks.retain(|it| it.rank.is_some_and(|it| ranks.contains(&it)));
    }
    chart.tracks.retain(|it| panels.is_empty() || panels.contains(&it.signal.panel()));
    match format {
        Format::Figure => return write_figure(arguments, &picture.summary, &chart),
        Format::Pprof if chart.stacks.is_empty() => {
            let why = "no call site in the session holds memory; sites are recorded only with eBPF";
            return Err(Error::Input(why.into()));
        }
        Format::Pprof => write_file(out, |file| pprof::write(&chart, file))?,
        Format::Perfetto => {
            write_file(out, |file| perfetto::write(&picture.summary, &chart, file))?
        }
        Format::Csv if chart.tracks.is_empty() => {
            return Err(Error::Input("the session has no samples for these panels".into()));
        }
        Format::Csv => write_file(out, |file| export::csv(&chart, &chart.tracks, file))?,
    }
    say(&format!("wrote {}", out.display()));
    Ok(0)
}

fn write_figure(arguments: &Arguments, summary: &Summary, chart: &Chart) -> Result<u8, Error> {
    let measured = chart.panels();
    let panels = match &arguments.panels[..] {
        [] => Vec::from_iter(measured.first().copied()),
        named => named.into(),
    };
    if panels.is_empty() || !panels.iter().all(|it| measured.contains(it)) {
        let lacking =
            panels.iter().find(|it| !measured.contains(it)).and_then(ValueEnum::to_possible_value);
        let what = lacking.map(|it| format!(" for {}", it.get_name())).unwrap_or_default();
        return Err(Error::Input(format!("the session has nothing to draw{what}")));
    }
    let stem = stem(&arguments.out);
    let files = figure::files(summary, chart, &panels, arguments.width)?;
    let earlier = contents(&stem.with_added_extension("svg")).unwrap_or_default();
    for (extension, bytes) in &files {
        let path = stem.with_added_extension(extension);
        arguments.inputs.spare(&path)?;
        if path != arguments.out {
            spare_users_file(&path, |old| old == bytes || figure::is_of(&earlier, old))?;
        }
    }
    for (extension, bytes) in files {
        write_file(&stem.with_added_extension(extension), |file| file.write_all(&bytes))?;
    }
    say(&format!("wrote {}.pdf, .svg, .png, .csv and .txt", stem.display()));
    Ok(0)
}

fn stem(out: &Path) -> PathBuf {
    let extension = out.extension().unwrap_or_default().to_ascii_lowercase();
    if out.is_dir() || out.as_os_str().as_encoded_bytes().ends_with(b"/") {
        out.join("figure")
    } else if FIGURE_EXTENSIONS.iter().any(|it| extension == *it) {
        out.with_extension("")
    } else {
        out.into()
    }
}
