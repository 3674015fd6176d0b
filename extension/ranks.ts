/** The Ranks view: the adapter's groups of ranks, drawn as a tree. */

import * as vscode from "vscode";
import { command, log, messageOf } from "./messages";
import { activeSession, listRanks, onAdapterEvent, type Rank } from "./session";
import { byteSize, details } from "./text";

export interface RankNode {
  session: vscode.DebugSession;
  rank: Rank;
}

interface GroupNode {
  label: string;
  members: RankNode[];
}

/** A larger group starts folded, so that the odd rank out is in view. */
const MAX_UNFOLDED_RANKS = 8;

const ICONS: Record<Rank["state"], [icon: string, color?: string]> = {
  starting: ["loading~spin"],
  running: ["play", "debugIcon.startForeground"],
  stopped: ["debug-pause", "debugIcon.pauseForeground"],
  waiting: ["watch", "problemsWarningIcon.foreground"],
  held: ["debug-pause", "problemsWarningIcon.foreground"],
  failed: ["error", "problemsErrorIcon.foreground"],
  exited: ["circle-slash"],
};

export function registerRanksView(): vscode.Disposable[] {
  const changed = new vscode.EventEmitter<undefined>();
  const refresh = () => {
    changed.fire(undefined);
  };
  return [
    changed,
    vscode.window.registerTreeDataProvider<GroupNode | RankNode>("dsdebug.ranks", {
      onDidChangeTreeData: changed.event,
      getChildren: (node) => (node ? ("members" in node ? node.members : []) : groups()),
      getTreeItem: (node) => ("members" in node ? groupItem(node) : rankItem(node)),
    }),
    vscode.debug.onDidChangeActiveDebugSession(refresh),
    onAdapterEvent("dsdebug/ranksChanged", refresh),
    command("dsdebug.rank.focus", ({ session, rank }: RankNode) =>
      session.customRequest("dsdebug/focus", { threadId: rank.threadId }),
    ),
  ];
}

async function groups(): Promise<GroupNode[]> {
  const session = activeSession();
  if (!session) return [];
  try {
    const list = await listRanks(session);
    const nodes = new Map(list.ranks.map((rank) => [rank.rank, { session, rank }]));
    return list.groups.map(({ label, ranks }) => ({
      label,
      members: ranks.flatMap((rank) => nodes.get(rank) ?? []),
    }));
  } catch (error) {
    // The session can end between its last event and this request.
    log.debug(`No ranks to show: ${messageOf(error)}`);
    return [];
  }
}

function groupItem({ label, members }: GroupNode): vscode.TreeItem {
  const { Collapsed, Expanded } = vscode.TreeItemCollapsibleState;
  return {
    label,
    tooltip: label,
    collapsibleState: members.length > MAX_UNFOLDED_RANKS ? Collapsed : Expanded,
  };
}

function rankItem(node: RankNode): vscode.TreeItem {
  const { rank, host, pid, state, description, debugged, location, memory, deviceMemory, step } = node.rank;
  const [icon, color] = ICONS[state];
  const figures = details(
    step !== null && `step ${step}`,
    deviceMemory !== null && `GPU ${byteSize(deviceMemory)}`,
    memory !== null && `RAM ${byteSize(memory)}`,
    !debugged && "not in the session",
  );
  const place = location && `${location.path}:${location.line} in ${location.function}`;
  return {
    label: `rank ${rank}`,
    description: figures,
    tooltip: [description, place, details(host, `pid ${pid}`), figures].filter(Boolean).join("\n"),
    iconPath: new vscode.ThemeIcon(icon, color ? new vscode.ThemeColor(color) : undefined),
    contextValue: debugged ? state : "untraced",
    command: { title: "Focus", command: "dsdebug.rank.focus", arguments: [node] },
  };
}
