//! Live memory by call stack, as nested boxes with the callers on top.

use std::collections::BTreeMap;

use maud::{Markup, html};
use observer_analysis::timeline::MemoryStack;
use observer_model::units::{bytes, percent};
use observer_model::{Pool, blame};

use super::name;

/// A narrower box could not be seen or pointed at. This also bounds the page.
const LEAST_SHARE: f64 = 0.004;
/// From the outermost caller. Deeper frames are cut, but never the one that is blamed.
const DEPTH: usize = 24;

#[derive(Default)]
struct FlameNode {
    bytes: u64,
    is_growing: bool,
    children: BTreeMap<String, FlameNode>,
}

pub(super) fn section(stacks: &[MemoryStack]) -> Markup {
    let pools = [Pool::Tensors, Pool::Device, Pool::Pinned, Pool::HostTensors];
    let of = |pool| stacks.iter().filter(move |stack| stack.pool == pool);
    html! {
        @if !stacks.is_empty() {
            section #sites {
                h2 { "Live memory by call site" }
                p.quiet {
                    "From when each process held the most. Callers are above what they call, and width is "
                    "bytes. Boxes marked ▲ keep growing. Click one to widen it."
                }
                @for pool in pools.into_iter().filter(|&pool| of(pool).next().is_some()) {
                    @let root = tree(of(pool));
                    @let sampled = if of(pool).all(|stack| stack.exact) { "" } else { ", of what was sampled" };
                    div.flame { (boxes(&format!("{}{sampled}", pool.label()), &root, root.bytes, root.bytes)) }
                }
            }
        }
    }
}

fn tree<'a>(stacks: impl Iterator<Item = &'a MemoryStack>) -> FlameNode {
    let mut root = FlameNode::default();
    for stack in stacks {
        // What lies inside the blamed line is a library's way to the allocator.
        let blamed = blame::frame(&stack.frames);
        let callers = stack.frames.iter().skip_while(|frame| Some(*frame) != blamed);
        let is_python = blamed.is_some_and(|frame| frame.module.is_none());
        let frames: Vec<_> =
            callers.filter(|frame| !is_python || frame.module.is_none()).take(DEPTH).collect();
        let mut node = &mut root;
        node.bytes = node.bytes.saturating_add(stack.live_bytes);
        for frame in frames.into_iter().rev() {
            let function = &frame.function;
            let label = match (frame.file.as_deref().map(blame::file_name), frame.line) {
                (Some(file), Some(line)) => format!("{function} {file}:{line}"),
                _ => function.clone(),
            };
            node = node.children.entry(name(&label, 160)).or_default();
            node.bytes = node.bytes.saturating_add(stack.live_bytes);
        }
        node.is_growing |= stack.is_growing;
    }
    root
}

fn boxes(label: &str, node: &FlameNode, parent_bytes: u64, all_bytes: u64) -> Markup {
    let share = |of: u64, whole: u64| of as f64 / whole as f64;
    let mut children: Vec<_> = node
        .children
        .iter()
        .filter(|child| share(child.1.bytes, all_bytes) >= LEAST_SHARE)
        .collect();
    children.sort_by_key(|child| std::cmp::Reverse(child.1.bytes));
    let text =
        format!("{}{label} · {}", if node.is_growing { "▲ " } else { "" }, bytes(node.bytes));
    html! {
        div.node style=(format!("width:{:.2}%", 100.0 * share(node.bytes, parent_bytes))) {
            button.growing[node.is_growing] type="button" title={ (text) ", " (percent(share(node.bytes, all_bytes))) } { (text) }
            div.callees { @for (label, child) in children { (boxes(label, child, node.bytes, all_bytes)) } }
        }
    }
}
