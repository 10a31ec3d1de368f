package rdmacore

import "structs"

// The C structures, as they are on 64-bit Linux. The tags name the members, and
// a lab test compares them, and the constants, with the real headers. Structures
// that only C allocates stop after the last member that is read. Addresses that
// Go stores are integers, which keeps the garbage collector out of C's memory.

type ibvDevice struct {
	_    structs.HostLayout
	_    [24]byte
	name [64]byte `c:"name"`
	node [64]byte `c:"dev_name"`
}

type ibvContext struct {
	_           structs.HostLayout
	device      *ibvDevice `c:"device"`
	_           [11]uintptr
	pollCQ      uintptr `c:"ops.poll_cq"`
	reqNotifyCQ uintptr `c:"ops.req_notify_cq"`
	_           [12]uintptr
	postSend    uintptr `c:"ops.post_send"`
	postRecv    uintptr `c:"ops.post_recv"`
	_           [5]uintptr
	cmdFD       int32 `c:"cmd_fd"`
	asyncFD     int32 `c:"async_fd"`
	compVectors int32 `c:"num_comp_vectors"`
}

type ibvDeviceAttr struct {
	_                structs.HostLayout
	_                [12]uint64
	vendor           uint32 `c:"vendor_id"`
	_                [3]uint32
	maxWR            int32 `c:"max_qp_wr"`
	_                uint32
	maxSGE           int32 `c:"max_sge"`
	maxReadSGE       int32 `c:"max_sge_rd"`
	_                int32
	maxCQE           int32 `c:"max_cqe"`
	_                [2]int32
	maxResponder     int32 `c:"max_qp_rd_atom"`
	_                [2]int32
	maxInitiator     int32 `c:"max_qp_init_rd_atom"`
	_                [67]byte
	physicalPortsLen uint8 `c:"phys_port_cnt"`
}

type ibvPortAttr struct {
	_          structs.HostLayout
	_          [2]uint32
	activeMTU  uint32 `c:"active_mtu"`
	gidsLen    int32  `c:"gid_tbl_len"`
	_          uint32
	maxMessage uint32 `c:"max_msg_sz"`
	_          [10]byte
	lid        uint16   `c:"lid"`
	_          [20]byte // newer releases use four bytes more than v44's 52
}

type ibvGIDEntry struct {
	_       structs.HostLayout
	_       [0]uint64
	gid     [16]byte `c:"gid"`
	index   uint32   `c:"gid_index"`
	port    uint32   `c:"port_num"`
	kind    uint32   `c:"gid_type"`
	ifindex uint32   `c:"ndev_ifindex"`
}

type ibvCompChannel struct {
	_  structs.HostLayout
	_  uintptr
	fd int32 `c:"fd"`
}

type ibvMR struct {
	_         structs.HostLayout
	_         [36]byte
	localKey  uint32 `c:"lkey"`
	remoteKey uint32 `c:"rkey"`
}

type ibvQP struct {
	_   structs.HostLayout
	_   [52]byte
	num uint32 `c:"qp_num"`
}

type ibvSGE struct {
	_      structs.HostLayout
	addr   uintptr `c:"addr"`
	length uint32  `c:"length"`
	key    uint32  `c:"lkey"`
}

type ibvSendWR struct {
	_       structs.HostLayout
	id      uint64  `c:"wr_id"`
	next    uintptr `c:"next"`
	sges    uintptr `c:"sg_list"`
	sgesLen int32   `c:"num_sge"`
	opcode  uint32  `c:"opcode"`
	flags   uint32  `c:"send_flags"`
	imm     uint32  `c:"imm_data"`
	remote  uint64  `c:"wr.rdma.remote_addr,wr.ud.ah"`
	key     uint32  `c:"wr.rdma.rkey,wr.ud.remote_qpn"`
	qkey    uint32  `c:"wr.ud.remote_qkey"`
	_       [72]byte
}

type ibvRecvWR struct {
	_       structs.HostLayout
	id      uint64  `c:"wr_id"`
	next    uintptr `c:"next"`
	sges    uintptr `c:"sg_list"`
	sgesLen int32   `c:"num_sge"`
}

type ibvWC struct {
	_         structs.HostLayout
	id        uint64 `c:"wr_id"`
	status    uint32 `c:"status"`
	opcode    uint32 `c:"opcode"`
	vendorErr uint32 `c:"vendor_err"`
	length    uint32 `c:"byte_len"`
	imm       uint32 `c:"imm_data,invalidated_rkey"`
	_         uint32
	sourceQP  uint32 `c:"src_qp"`
	flags     uint32 `c:"wc_flags"`
	_         uint16
	sourceLID uint16 `c:"slid"`
	sl        uint8  `c:"sl"`
}

type ibvQPInitAttr struct {
	_         structs.HostLayout
	_         uintptr
	sendCQ    uintptr `c:"send_cq"`
	recvCQ    uintptr `c:"recv_cq"`
	_         uintptr
	sendDepth uint32 `c:"cap.max_send_wr"`
	recvDepth uint32 `c:"cap.max_recv_wr"`
	sendSGEs  uint32 `c:"cap.max_send_sge"`
	recvSGEs  uint32 `c:"cap.max_recv_sge"`
	inline    uint32 `c:"cap.max_inline_data"`
	kind      uint32 `c:"qp_type"`
	_         int32
}

type ibvAHAttr struct {
	_            structs.HostLayout
	_            [0]uint64
	dgid         [16]byte `c:"grh.dgid"`
	flowLabel    uint32   `c:"grh.flow_label"`
	sgidIndex    uint8    `c:"grh.sgid_index"`
	hopLimit     uint8    `c:"grh.hop_limit"`
	trafficClass uint8    `c:"grh.traffic_class"`
	_            uint8
	dlid         uint16 `c:"dlid"`
	sl           uint8  `c:"sl"`
	_            [2]uint8
	global       uint8 `c:"is_global"`
	port         uint8 `c:"port_num"`
}

type ibvQPAttr struct {
	_              structs.HostLayout
	state          uint32 `c:"qp_state"`
	_              uint32
	mtu            uint32 `c:"path_mtu"`
	_              [11]uint32
	ah             ibvAHAttr `c:"ah_attr"`
	_              [38]byte
	initiatorDepth uint8 `c:"max_rd_atomic"`
	responderDepth uint8 `c:"max_dest_rd_atomic"`
	rnrDelay       uint8 `c:"min_rnr_timer"`
	_              uint8
	timeout        uint8 `c:"timeout"`
	retries        uint8 `c:"retry_cnt"`
	rnrRetries     uint8 `c:"rnr_retry"`
	_              [11]byte
}

type ibvAsyncEvent struct {
	_       structs.HostLayout
	element uintptr `c:"element.qp,element.cq"`
	kind    uint32  `c:"event_type"`
}

// ibvSAPathRec is the path of a resolved route. Its byte arrays are big-endian.
type ibvSAPathRec struct {
	_            structs.HostLayout
	_            [0]uint64
	dgid         [16]byte `c:"dgid"`
	sgid         [16]byte `c:"sgid"`
	dlid         [2]byte  `c:"dlid"`
	slid         [2]byte  `c:"slid"`
	_            int32
	flowLabel    [4]byte `c:"flow_label"`
	hopLimit     uint8   `c:"hop_limit"`
	trafficClass uint8   `c:"traffic_class"`
	_            [8]byte
	pkey         [2]byte `c:"pkey"`
	sl           uint8   `c:"sl"`
	_            uint8
	mtu          uint8 `c:"mtu"`
	_            uint8
	rate         uint8 `c:"rate"`
	_            uint8
	lifetime     uint8 `c:"packet_life_time"`
}

// ibvPathData is a PathRecord as it is on the wire, for RDMA_OPTION_IB_PATH.
type ibvPathData struct {
	_            structs.HostLayout
	flags        uint32 `c:"flags"`
	_            uint32
	_            uint64
	dgid         [16]byte `c:"path.dgid"`
	sgid         [16]byte `c:"path.sgid"`
	dlid         [2]byte  `c:"path.dlid"`
	slid         [2]byte  `c:"path.slid"`
	flowAndHops  [4]byte  `c:"path.flowlabel_hoplimit"`
	trafficClass uint8    `c:"path.tclass"`
	reversible   uint8    `c:"path.reversible_numpath"`
	pkey         [2]byte  `c:"path.pkey"`
	classAndSL   [2]byte  `c:"path.qosclass_sl"`
	mtu          uint8    `c:"path.mtu"`
	rate         uint8    `c:"path.rate"`
	lifetime     uint8    `c:"path.packetlifetime"`
	_            [7]byte
}

type rdmaEventChannel struct {
	_  structs.HostLayout
	fd int32 `c:"fd"`
}

// A sockaddr is a struct sockaddr_storage.
type sockaddr [128]byte

type rdmaCMID struct {
	_        structs.HostLayout
	verbs    *ibvContext `c:"verbs"`
	_        [3]uintptr
	local    sockaddr      `c:"route.addr.src_storage"`
	remote   sockaddr      `c:"route.addr.dst_storage"`
	sgid     [16]byte      `c:"route.addr.addr.ibaddr.sgid"`
	dgid     [16]byte      `c:"route.addr.addr.ibaddr.dgid"`
	pkey     [2]byte       `c:"route.addr.addr.ibaddr.pkey"`
	path     *ibvSAPathRec `c:"route.path_rec"`
	pathsLen int32         `c:"route.num_paths"`
	_        [2]uint32
	port     uint8 `c:"port_num"`
}

type rdmaConnParam struct {
	_              structs.HostLayout
	data           uintptr `c:"private_data"`
	dataLen        uint8   `c:"private_data_len"`
	responderDepth uint8   `c:"responder_resources"`
	initiatorDepth uint8   `c:"initiator_depth"`
	flowControl    uint8   `c:"flow_control"`
	retries        uint8   `c:"retry_count"`
	rnrRetries     uint8   `c:"rnr_retry_count"`
	qpn            uint32  `c:"qp_num"`
}

type rdmaCMEvent struct {
	_              structs.HostLayout
	id             *rdmaCMID `c:"id"`
	listener       *rdmaCMID `c:"listen_id"`
	kind           eventKind `c:"event"`
	status         int32     `c:"status"`
	data           *byte     `c:"param.conn.private_data,param.ud.private_data"`
	dataLen        uint8     `c:"param.conn.private_data_len,param.ud.private_data_len"`
	responderDepth uint8     `c:"param.conn.responder_resources"`
	initiatorDepth uint8     `c:"param.conn.initiator_depth"`
	ah             ibvAHAttr `c:"param.ud.ah_attr"`
	qpn            uint32    `c:"param.ud.qp_num"`
	qkey           uint32    `c:"param.ud.qkey"`
}

// An eventKind is a kind of connection manager event.
type eventKind uint32

const (
	eventAddrResolved    eventKind = 0  // RDMA_CM_EVENT_ADDR_RESOLVED
	eventAddrError       eventKind = 1  // RDMA_CM_EVENT_ADDR_ERROR
	eventRouteResolved   eventKind = 2  // RDMA_CM_EVENT_ROUTE_RESOLVED
	eventRouteError      eventKind = 3  // RDMA_CM_EVENT_ROUTE_ERROR
	eventConnectRequest  eventKind = 4  // RDMA_CM_EVENT_CONNECT_REQUEST
	eventConnectResponse eventKind = 5  // RDMA_CM_EVENT_CONNECT_RESPONSE
	eventConnectError    eventKind = 6  // RDMA_CM_EVENT_CONNECT_ERROR
	eventUnreachable     eventKind = 7  // RDMA_CM_EVENT_UNREACHABLE
	eventRejected        eventKind = 8  // RDMA_CM_EVENT_REJECTED
	eventEstablished     eventKind = 9  // RDMA_CM_EVENT_ESTABLISHED
	eventDisconnected    eventKind = 10 // RDMA_CM_EVENT_DISCONNECTED
	eventDeviceRemoval   eventKind = 11 // RDMA_CM_EVENT_DEVICE_REMOVAL
)

const (
	spaceIB  = 0x013f // RDMA_PS_IB
	spaceTCP = 0x0106 // RDMA_PS_TCP
	spaceUDP = 0x0111 // RDMA_PS_UDP

	udpQKey = 0x01234567 // RDMA_UDP_QKEY

	levelID          = 0 // RDMA_OPTION_ID
	levelIB          = 1 // RDMA_OPTION_IB
	optionTOS        = 0 // RDMA_OPTION_ID_TOS
	optionAckTimeout = 3 // RDMA_OPTION_ID_ACK_TIMEOUT
	optionPath       = 1 // RDMA_OPTION_IB_PATH

	primaryPath = 0x2b // IBV_PATH_FLAG_GMP | IBV_PATH_FLAG_PRIMARY | IBV_PATH_FLAG_BIDIRECTIONAL
	gidRoCEv2   = 2    // IBV_GID_TYPE_ROCE_V2

	accessLocalWrite  = 1 // IBV_ACCESS_LOCAL_WRITE
	accessRemoteWrite = 2 // IBV_ACCESS_REMOTE_WRITE
	accessRemoteRead  = 4 // IBV_ACCESS_REMOTE_READ

	qpRC = 2 // IBV_QPT_RC
	qpUD = 4 // IBV_QPT_UD

	stateInit  = 1 // IBV_QPS_INIT
	stateRTR   = 2 // IBV_QPS_RTR
	stateRTS   = 3 // IBV_QPS_RTS
	stateError = 6 // IBV_QPS_ERR

	maskState   = 1       // IBV_QP_STATE
	maskSendPSN = 1 << 16 // IBV_QP_SQ_PSN

	wrWrite    = 0 // IBV_WR_RDMA_WRITE
	wrWriteImm = 1 // IBV_WR_RDMA_WRITE_WITH_IMM
	wrSend     = 2 // IBV_WR_SEND
	wrSendImm  = 3 // IBV_WR_SEND_WITH_IMM
	wrRead     = 4 // IBV_WR_RDMA_READ

	sendSignaled = 2 // IBV_SEND_SIGNALED
	sendInline   = 8 // IBV_SEND_INLINE

	wcRecvWriteImm = 129 // IBV_WC_RECV_RDMA_WITH_IMM

	wcHasGRH        = 1 // IBV_WC_GRH
	wcHasImm        = 2 // IBV_WC_WITH_IMM
	wcHasInvalidate = 8 // IBV_WC_WITH_INV

	wcSuccess          = 0  // IBV_WC_SUCCESS
	wcLocalLength      = 1  // IBV_WC_LOC_LEN_ERR
	wcLocalOperation   = 2  // IBV_WC_LOC_QP_OP_ERR
	wcLocalProtection  = 4  // IBV_WC_LOC_PROT_ERR
	wcFlushed          = 5  // IBV_WC_WR_FLUSH_ERR
	wcBadResponse      = 7  // IBV_WC_BAD_RESP_ERR
	wcLocalAccess      = 8  // IBV_WC_LOC_ACCESS_ERR
	wcInvalidRequest   = 9  // IBV_WC_REM_INV_REQ_ERR
	wcRemoteAccess     = 10 // IBV_WC_REM_ACCESS_ERR
	wcRemoteOperation  = 11 // IBV_WC_REM_OP_ERR
	wcRetriesExceeded  = 12 // IBV_WC_RETRY_EXC_ERR
	wcReceiverNotReady = 13 // IBV_WC_RNR_RETRY_EXC_ERR

	asyncCQError       = 0  // IBV_EVENT_CQ_ERR
	asyncQPFatal       = 1  // IBV_EVENT_QP_FATAL
	asyncRequestError  = 2  // IBV_EVENT_QP_REQ_ERR
	asyncAccessError   = 3  // IBV_EVENT_QP_ACCESS_ERR
	asyncCommEstablish = 4  // IBV_EVENT_COMM_EST
	asyncDeviceFatal   = 8  // IBV_EVENT_DEVICE_FATAL
	asyncPortActive    = 9  // IBV_EVENT_PORT_ACTIVE
	asyncPortError     = 10 // IBV_EVENT_PORT_ERR
	asyncLIDChange     = 11 // IBV_EVENT_LID_CHANGE
	asyncPKeyChange    = 12 // IBV_EVENT_PKEY_CHANGE
	asyncSMChange      = 13 // IBV_EVENT_SM_CHANGE
	asyncReregister    = 17 // IBV_EVENT_CLIENT_REREGISTER
	asyncGIDChange     = 18 // IBV_EVENT_GID_CHANGE
)

// The vendor IDs by which Linux's software devices are known.
const (
	vendorRXE = 0xffffff
	vendorSIW = 0x626d74
)
