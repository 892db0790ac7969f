// Generated from gather.cu by `make ptx`. Do not edit.
R"ptx(
.version 8.0
.target sm_50
.address_size 64
.global .align 1 .b8 _ZN7forebay6detail13gather_kernel6kEntryE[15] = {102, 111, 114, 101, 98, 97, 121, 95, 103, 97, 116, 104, 101, 114, 0};
.global .align 4 .u32 _ZN7forebay6detail13gather_kernel13kBlockThreadsE = 512;
.global .align 8 .u64 _ZN7forebay6detail13gather_kernel10kWordBytesE = 16;
.global .align 8 .u64 _ZN7forebay6detail13gather_kernel10kLineBytesE = 128;
.global .align 8 .u64 _ZN7forebay6detail13gather_kernel10kLineWordsE = 8;
.visible .entry forebay_gather(
	.param .align 8 .b8 forebay_gather_param_0[80]
)
.maxntid 512, 1, 1
{
	.reg .pred 	%p<180>;
	.reg .b16 	%rs<25>;
	.reg .b32 	%r<136>;
	.reg .b64 	%rd<763>;
	ld.param.u64 	%rd2, [forebay_gather_param_0+8];
	ld.param.u64 	%rd3, [forebay_gather_param_0+16];
	ld.param.u64 	%rd4, [forebay_gather_param_0+24];
	ld.param.u64 	%rd1, [forebay_gather_param_0];
	ld.param.u64 	%rd11, [forebay_gather_param_0+64];
	ld.param.u64 	%rd12, [forebay_gather_param_0+32];
	ld.param.u64 	%rd10, [forebay_gather_param_0+72];
	ld.param.u64 	%rd8, [forebay_gather_param_0+48];
	ld.param.u64 	%rd9, [forebay_gather_param_0+40];
	ld.param.u64 	%rd7, [forebay_gather_param_0+56];
	mov.u32 	%r1, %ntid.x;
	mov.u32 	%r2, %ctaid.x;
	mov.u32 	%r3, %tid.x;
	mad.lo.s32 	%r4, %r2, %r1, %r3;
	cvt.u64.u32 	%rd5, %r4;
	mov.u32 	%r5, %nctaid.x;
	mul.lo.s32 	%r6, %r5, %r1;
	cvt.u64.u32 	%rd6, %r6;
	setp.eq.s64 	%p1, %rd7, 0;
	or.b64  	%rd295, %rd9, %rd8;
	selp.b64 	%rd296, 0, %rd295, %p1;
	setp.eq.s64 	%p2, %rd10, 0;
	or.b64  	%rd297, %rd11, %rd12;
	or.b64  	%rd298, %rd297, 128;
	selp.b64 	%rd299, 128, %rd298, %p2;
	or.b64  	%rd300, %rd299, %rd296;
	neg.s64 	%rd301, %rd300;
	and.b64  	%rd13, %rd300, %rd301;
	or.b64  	%rd302, %rd1, %rd12;
	or.b64  	%rd303, %rd302, %rd13;
	or.b64  	%rd304, %rd303, 16;
	neg.s64 	%rd305, %rd304;
	and.b64  	%rd294, %rd304, %rd305;
	setp.gt.s64 	%p3, %rd294, 3;
	@%p3 bra 	$L__BB0_3;
	setp.eq.s64 	%p6, %rd294, 1;
	@%p6 bra 	$L__BB0_130;
	setp.eq.s64 	%p7, %rd294, 2;
	@%p7 bra 	$L__BB0_75;
	bra.uni 	$L__BB0_217;
$L__BB0_75:
	or.b64  	%rd434, %rd13, 16;
	neg.s64 	%rd435, %rd434;
	and.b64  	%rd436, %rd434, %rd435;
	add.s64 	%rd437, %rd12, 31;
	sub.s64 	%rd120, %rd437, %rd436;
	setp.gt.u64 	%p64, %rd120, 143;
	@%p64 bra 	$L__BB0_77;
	bra.uni 	$L__BB0_76;
$L__BB0_77:
	or.b64  	%rd440, %rd13, 128;
	neg.s64 	%rd441, %rd440;
	and.b64  	%rd442, %rd440, %rd441;
	add.s64 	%rd443, %rd12, 255;
	sub.s64 	%rd444, %rd443, %rd442;
	shr.u64 	%rd445, %rd444, 4;
	and.b64  	%rd724, %rd445, 1152921504606846968;
	bra.uni 	$L__BB0_78;
$L__BB0_3:
	setp.eq.s64 	%p4, %rd294, 4;
	@%p4 bra 	$L__BB0_36;
	setp.ne.s64 	%p5, %rd294, 8;
	@%p5 bra 	$L__BB0_217;
	or.b64  	%rd306, %rd13, 16;
	neg.s64 	%rd307, %rd306;
	and.b64  	%rd308, %rd306, %rd307;
	add.s64 	%rd309, %rd12, 31;
	sub.s64 	%rd14, %rd309, %rd308;
	setp.gt.u64 	%p8, %rd14, 143;
	@%p8 bra 	$L__BB0_7;
	bra.uni 	$L__BB0_6;
$L__BB0_7:
	or.b64  	%rd312, %rd13, 128;
	neg.s64 	%rd313, %rd312;
	and.b64  	%rd314, %rd312, %rd313;
	add.s64 	%rd315, %rd12, 255;
	sub.s64 	%rd316, %rd315, %rd314;
	shr.u64 	%rd317, %rd316, 4;
	and.b64  	%rd698, %rd317, 1152921504606846968;
	bra.uni 	$L__BB0_8;
$L__BB0_130:
	or.b64  	%rd520, %rd13, 16;
	neg.s64 	%rd521, %rd520;
	and.b64  	%rd522, %rd520, %rd521;
	add.s64 	%rd523, %rd12, 31;
	sub.s64 	%rd178, %rd523, %rd522;
	setp.gt.u64 	%p102, %rd178, 143;
	@%p102 bra 	$L__BB0_132;
	bra.uni 	$L__BB0_131;
$L__BB0_132:
	or.b64  	%rd526, %rd13, 128;
	neg.s64 	%rd527, %rd526;
	and.b64  	%rd528, %rd526, %rd527;
	add.s64 	%rd529, %rd12, 255;
	sub.s64 	%rd530, %rd529, %rd528;
	shr.u64 	%rd531, %rd530, 4;
	and.b64  	%rd737, %rd531, 1152921504606846968;
	bra.uni 	$L__BB0_133;
$L__BB0_36:
	or.b64  	%rd368, %rd13, 16;
	neg.s64 	%rd369, %rd368;
	and.b64  	%rd370, %rd368, %rd369;
	add.s64 	%rd371, %rd12, 31;
	sub.s64 	%rd66, %rd371, %rd370;
	setp.gt.u64 	%p34, %rd66, 143;
	@%p34 bra 	$L__BB0_38;
	bra.uni 	$L__BB0_37;
$L__BB0_38:
	or.b64  	%rd374, %rd13, 128;
	neg.s64 	%rd375, %rd374;
	and.b64  	%rd376, %rd374, %rd375;
	add.s64 	%rd377, %rd12, 255;
	sub.s64 	%rd378, %rd377, %rd376;
	shr.u64 	%rd379, %rd378, 4;
	and.b64  	%rd711, %rd379, 1152921504606846968;
	bra.uni 	$L__BB0_39;
$L__BB0_217:
	or.b64  	%rd640, %rd13, 16;
	neg.s64 	%rd641, %rd640;
	and.b64  	%rd642, %rd640, %rd641;
	add.s64 	%rd643, %rd12, 31;
	sub.s64 	%rd244, %rd643, %rd642;
	setp.gt.u64 	%p156, %rd244, 143;
	@%p156 bra 	$L__BB0_219;
	bra.uni 	$L__BB0_218;
$L__BB0_219:
	or.b64  	%rd646, %rd13, 128;
	neg.s64 	%rd647, %rd646;
	and.b64  	%rd648, %rd646, %rd647;
	add.s64 	%rd649, %rd12, 255;
	sub.s64 	%rd650, %rd649, %rd648;
	shr.u64 	%rd651, %rd650, 4;
	and.b64  	%rd750, %rd651, 1152921504606846968;
	bra.uni 	$L__BB0_220;
$L__BB0_76:
	shr.u64 	%rd438, %rd120, 4;
	setp.lt.u64 	%p65, %rd120, 80;
	selp.b64 	%rd439, 4, 8, %p65;
	setp.lt.u64 	%p66, %rd120, 48;
	selp.b64 	%rd724, %rd438, %rd439, %p66;
$L__BB0_78:
	and.b64  	%rd446, %rd724, 1152921500311879680;
	setp.eq.s64 	%p67, %rd446, 0;
	@%p67 bra 	$L__BB0_80;
	div.u64 	%rd725, %rd6, %rd724;
	mul.lo.s64 	%rd447, %rd725, %rd724;
	sub.s64 	%rd726, %rd6, %rd447;
	bra.uni 	$L__BB0_81;
$L__BB0_6:
	shr.u64 	%rd310, %rd14, 4;
	setp.lt.u64 	%p9, %rd14, 80;
	selp.b64 	%rd311, 4, 8, %p9;
	setp.lt.u64 	%p10, %rd14, 48;
	selp.b64 	%rd698, %rd310, %rd311, %p10;
$L__BB0_8:
	and.b64  	%rd318, %rd698, 1152921500311879680;
	setp.eq.s64 	%p11, %rd318, 0;
	@%p11 bra 	$L__BB0_10;
	div.u64 	%rd699, %rd6, %rd698;
	mul.lo.s64 	%rd319, %rd699, %rd698;
	sub.s64 	%rd700, %rd6, %rd319;
	bra.uni 	$L__BB0_11;
$L__BB0_131:
	shr.u64 	%rd524, %rd178, 4;
	setp.lt.u64 	%p103, %rd178, 80;
	selp.b64 	%rd525, 4, 8, %p103;
	setp.lt.u64 	%p104, %rd178, 48;
	selp.b64 	%rd737, %rd524, %rd525, %p104;
$L__BB0_133:
	and.b64  	%rd532, %rd737, 1152921500311879680;
	setp.eq.s64 	%p105, %rd532, 0;
	@%p105 bra 	$L__BB0_135;
	div.u64 	%rd738, %rd6, %rd737;
	mul.lo.s64 	%rd533, %rd738, %rd737;
	sub.s64 	%rd739, %rd6, %rd533;
	bra.uni 	$L__BB0_136;
$L__BB0_37:
	shr.u64 	%rd372, %rd66, 4;
	setp.lt.u64 	%p35, %rd66, 80;
	selp.b64 	%rd373, 4, 8, %p35;
	setp.lt.u64 	%p36, %rd66, 48;
	selp.b64 	%rd711, %rd372, %rd373, %p36;
$L__BB0_39:
	and.b64  	%rd380, %rd711, 1152921500311879680;
	setp.eq.s64 	%p37, %rd380, 0;
	@%p37 bra 	$L__BB0_41;
	div.u64 	%rd712, %rd6, %rd711;
	mul.lo.s64 	%rd381, %rd712, %rd711;
	sub.s64 	%rd713, %rd6, %rd381;
	bra.uni 	$L__BB0_42;
$L__BB0_218:
	shr.u64 	%rd644, %rd244, 4;
	setp.lt.u64 	%p157, %rd244, 80;
	selp.b64 	%rd645, 4, 8, %p157;
	setp.lt.u64 	%p158, %rd244, 48;
	selp.b64 	%rd750, %rd644, %rd645, %p158;
$L__BB0_220:
	and.b64  	%rd652, %rd750, 1152921500311879680;
	setp.eq.s64 	%p159, %rd652, 0;
	@%p159 bra 	$L__BB0_222;
	div.u64 	%rd751, %rd6, %rd750;
	mul.lo.s64 	%rd653, %rd751, %rd750;
	sub.s64 	%rd752, %rd6, %rd653;
	bra.uni 	$L__BB0_223;
$L__BB0_80:
	cvt.u32.u64 	%r41, %rd724;
	cvt.u32.u64 	%r42, %rd6;
	div.u32 	%r43, %r42, %r41;
	mul.lo.s32 	%r44, %r43, %r41;
	sub.s32 	%r45, %r42, %r44;
	cvt.u64.u32 	%rd725, %r43;
	cvt.u64.u32 	%rd726, %r45;
$L__BB0_81:
	@%p67 bra 	$L__BB0_83;
	div.u64 	%rd729, %rd5, %rd724;
	mul.lo.s64 	%rd449, %rd729, %rd724;
	sub.s64 	%rd730, %rd5, %rd449;
	bra.uni 	$L__BB0_84;
$L__BB0_10:
	cvt.u32.u64 	%r7, %rd698;
	cvt.u32.u64 	%r8, %rd6;
	div.u32 	%r9, %r8, %r7;
	mul.lo.s32 	%r10, %r9, %r7;
	sub.s32 	%r11, %r8, %r10;
	cvt.u64.u32 	%rd699, %r9;
	cvt.u64.u32 	%rd700, %r11;
$L__BB0_11:
	@%p11 bra 	$L__BB0_13;
	div.u64 	%rd703, %rd5, %rd698;
	mul.lo.s64 	%rd321, %rd703, %rd698;
	sub.s64 	%rd704, %rd5, %rd321;
	bra.uni 	$L__BB0_14;
$L__BB0_135:
	cvt.u32.u64 	%r52, %rd737;
	cvt.u32.u64 	%r53, %rd6;
	div.u32 	%r54, %r53, %r52;
	mul.lo.s32 	%r55, %r54, %r52;
	sub.s32 	%r56, %r53, %r55;
	cvt.u64.u32 	%rd738, %r54;
	cvt.u64.u32 	%rd739, %r56;
$L__BB0_136:
	@%p105 bra 	$L__BB0_138;
	div.u64 	%rd742, %rd5, %rd737;
	mul.lo.s64 	%rd535, %rd742, %rd737;
	sub.s64 	%rd743, %rd5, %rd535;
	bra.uni 	$L__BB0_139;
$L__BB0_41:
	cvt.u32.u64 	%r18, %rd711;
	cvt.u32.u64 	%r19, %rd6;
	div.u32 	%r20, %r19, %r18;
	mul.lo.s32 	%r21, %r20, %r18;
	sub.s32 	%r22, %r19, %r21;
	cvt.u64.u32 	%rd712, %r20;
	cvt.u64.u32 	%rd713, %r22;
$L__BB0_42:
	@%p37 bra 	$L__BB0_44;
	div.u64 	%rd716, %rd5, %rd711;
	mul.lo.s64 	%rd383, %rd716, %rd711;
	sub.s64 	%rd717, %rd5, %rd383;
	bra.uni 	$L__BB0_45;
$L__BB0_222:
	cvt.u32.u64 	%r125, %rd750;
	cvt.u32.u64 	%r126, %rd6;
	div.u32 	%r127, %r126, %r125;
	mul.lo.s32 	%r128, %r127, %r125;
	sub.s32 	%r129, %r126, %r128;
	cvt.u64.u32 	%rd751, %r127;
	cvt.u64.u32 	%rd752, %r129;
$L__BB0_223:
	@%p159 bra 	$L__BB0_225;
	div.u64 	%rd755, %rd5, %rd750;
	mul.lo.s64 	%rd655, %rd755, %rd750;
	sub.s64 	%rd756, %rd5, %rd655;
	bra.uni 	$L__BB0_226;
$L__BB0_83:
	cvt.u32.u64 	%r46, %rd724;
	cvt.u32.u64 	%r47, %rd5;
	div.u32 	%r48, %r47, %r46;
	mul.lo.s32 	%r49, %r48, %r46;
	sub.s32 	%r50, %r47, %r49;
	cvt.u64.u32 	%rd729, %r48;
	cvt.u64.u32 	%rd730, %r50;
$L__BB0_84:
	setp.ge.u64 	%p69, %rd729, %rd4;
	@%p69 bra 	$L__BB0_244;
	mul.lo.s64 	%rd450, %rd10, %rd12;
	add.s64 	%rd137, %rd450, %rd11;
	add.s64 	%rd451, %rd7, -1;
	mul.lo.s64 	%rd452, %rd451, %rd8;
	add.s64 	%rd453, %rd452, %rd9;
	setp.lt.s64 	%p71, %rd8, 0;
	selp.b64 	%rd454, %rd9, %rd453, %p71;
	add.s64 	%rd455, %rd454, %rd12;
	selp.b64 	%rd456, %rd453, %rd9, %p71;
	selp.b64 	%rd138, %rd9, %rd456, %p1;
	selp.b64 	%rd139, %rd9, %rd455, %p1;
	setp.gt.u64 	%p72, %rd724, 8;
	selp.b64 	%rd140, -128, -16, %p72;
$L__BB0_86:
	mul.lo.s64 	%rd457, %rd729, %rd3;
	add.s64 	%rd143, %rd457, %rd2;
	setp.eq.s64 	%p73, %rd3, 4;
	@%p73 bra 	$L__BB0_88;
	bra.uni 	$L__BB0_87;
$L__BB0_88:
	ld.global.ca.s32 %r51, [%rd143];
	cvt.s64.s32 	%rd731, %r51;
	bra.uni 	$L__BB0_89;
$L__BB0_87:
	ld.global.ca.s64 %rd731, [%rd143];
$L__BB0_89:
	shr.s64 	%rd464, %rd731, 63;
	xor.b64  	%rd147, %rd464, %rd731;
	setp.lt.s64 	%p74, %rd731, 0;
	selp.b64 	%rd465, %rd10, %rd7, %p74;
	setp.ge.u64 	%p75, %rd147, %rd465;
	mov.u64 	%rd732, 0;
	mov.u64 	%rd733, %rd732;
	mov.u64 	%rd734, %rd732;
	@%p75 bra 	$L__BB0_93;
	@%p74 bra 	$L__BB0_92;
	mul.lo.s64 	%rd466, %rd147, %rd8;
	add.s64 	%rd732, %rd466, %rd9;
	mov.u64 	%rd733, %rd138;
	mov.u64 	%rd734, %rd139;
	bra.uni 	$L__BB0_93;
$L__BB0_92:
	mul.lo.s64 	%rd467, %rd147, %rd12;
	add.s64 	%rd732, %rd467, %rd11;
	mov.u64 	%rd733, %rd11;
	mov.u64 	%rd734, %rd137;
$L__BB0_93:
	mul.lo.s64 	%rd468, %rd729, %rd12;
	add.s64 	%rd157, %rd468, %rd1;
	and.b64  	%rd469, %rd732, %rd140;
	shl.b64 	%rd470, %rd730, 4;
	add.s64 	%rd159, %rd469, %rd470;
	add.s64 	%rd471, %rd159, 16;
	setp.le.u64 	%p77, %rd471, %rd732;
	add.s64 	%rd472, %rd732, %rd12;
	setp.le.u64 	%p78, %rd472, %rd159;
	or.pred  	%p79, %p78, %p77;
	@%p79 bra 	$L__BB0_129;
	sub.s64 	%rd163, %rd159, %rd732;
	setp.eq.s64 	%p80, %rd734, 0;
	mov.u64 	%rd735, 0;
	mov.u64 	%rd736, %rd735;
	@%p80 bra 	$L__BB0_113;
	setp.gt.u64 	%p81, %rd733, %rd159;
	setp.gt.u64 	%p82, %rd471, %rd734;
	or.pred  	%p83, %p81, %p82;
	@%p83 bra 	$L__BB0_97;
	bra.uni 	$L__BB0_96;
$L__BB0_97:
	setp.ge.u64 	%p84, %rd163, %rd12;
	@%p84 bra 	$L__BB0_99;
	add.s64 	%rd480, %rd163, %rd157;
	ld.global.ca.u16 %rs1, [%rd159];
	st.global.wb.u16 [%rd480], %rs1;
$L__BB0_99:
	add.s64 	%rd166, %rd163, 2;
	setp.ge.u64 	%p85, %rd166, %rd12;
	@%p85 bra 	$L__BB0_101;
	add.s64 	%rd482, %rd166, %rd157;
	add.s64 	%rd481, %rd159, 2;
	ld.global.ca.u16 %rs3, [%rd481];
	st.global.wb.u16 [%rd482], %rs3;
$L__BB0_101:
	add.s64 	%rd167, %rd163, 4;
	setp.ge.u64 	%p86, %rd167, %rd12;
	@%p86 bra 	$L__BB0_103;
	add.s64 	%rd484, %rd167, %rd157;
	add.s64 	%rd483, %rd159, 4;
	ld.global.ca.u16 %rs5, [%rd483];
	st.global.wb.u16 [%rd484], %rs5;
$L__BB0_103:
	add.s64 	%rd168, %rd163, 6;
	setp.ge.u64 	%p87, %rd168, %rd12;
	@%p87 bra 	$L__BB0_105;
	add.s64 	%rd486, %rd168, %rd157;
	add.s64 	%rd485, %rd159, 6;
	ld.global.ca.u16 %rs7, [%rd485];
	st.global.wb.u16 [%rd486], %rs7;
$L__BB0_105:
	add.s64 	%rd169, %rd163, 8;
	setp.ge.u64 	%p88, %rd169, %rd12;
	@%p88 bra 	$L__BB0_107;
	add.s64 	%rd488, %rd169, %rd157;
	add.s64 	%rd487, %rd159, 8;
	ld.global.ca.u16 %rs9, [%rd487];
	st.global.wb.u16 [%rd488], %rs9;
$L__BB0_107:
	add.s64 	%rd170, %rd163, 10;
	setp.ge.u64 	%p89, %rd170, %rd12;
	@%p89 bra 	$L__BB0_109;
	add.s64 	%rd490, %rd170, %rd157;
	add.s64 	%rd489, %rd159, 10;
	ld.global.ca.u16 %rs11, [%rd489];
	st.global.wb.u16 [%rd490], %rs11;
$L__BB0_109:
	add.s64 	%rd171, %rd163, 12;
	setp.ge.u64 	%p90, %rd171, %rd12;
	@%p90 bra 	$L__BB0_111;
	add.s64 	%rd492, %rd171, %rd157;
	add.s64 	%rd491, %rd159, 12;
	ld.global.ca.u16 %rs13, [%rd491];
	st.global.wb.u16 [%rd492], %rs13;
$L__BB0_111:
	add.s64 	%rd172, %rd163, 14;
	setp.ge.u64 	%p91, %rd172, %rd12;
	@%p91 bra 	$L__BB0_129;
	add.s64 	%rd494, %rd172, %rd157;
	add.s64 	%rd493, %rd159, 14;
	ld.global.ca.u16 %rs15, [%rd493];
	st.global.wb.u16 [%rd494], %rs15;
	bra.uni 	$L__BB0_129;
$L__BB0_96:
	ld.global.ca.v2.u64 {%rd735,%rd736}, [%rd159];
$L__BB0_113:
	add.s64 	%rd175, %rd163, %rd157;
	setp.ge.u64 	%p92, %rd163, %rd12;
	@%p92 bra 	$L__BB0_115;
	cvt.u16.u64 	%rs17, %rd735;
	st.global.wb.u16 [%rd175], %rs17;
$L__BB0_115:
	add.s64 	%rd496, %rd163, 2;
	setp.ge.u64 	%p93, %rd496, %rd12;
	@%p93 bra 	$L__BB0_117;
	add.s64 	%rd497, %rd175, 2;
	shr.u64 	%rd498, %rd735, 16;
	cvt.u16.u64 	%rs18, %rd498;
	st.global.wb.u16 [%rd497], %rs18;
$L__BB0_117:
	add.s64 	%rd499, %rd163, 4;
	setp.ge.u64 	%p94, %rd499, %rd12;
	@%p94 bra 	$L__BB0_119;
	add.s64 	%rd500, %rd175, 4;
	shr.u64 	%rd501, %rd735, 32;
	cvt.u16.u64 	%rs19, %rd501;
	st.global.wb.u16 [%rd500], %rs19;
$L__BB0_119:
	add.s64 	%rd502, %rd163, 6;
	setp.ge.u64 	%p95, %rd502, %rd12;
	@%p95 bra 	$L__BB0_121;
	add.s64 	%rd503, %rd175, 6;
	shr.u64 	%rd504, %rd735, 48;
	cvt.u16.u64 	%rs20, %rd504;
	st.global.wb.u16 [%rd503], %rs20;
$L__BB0_121:
	add.s64 	%rd505, %rd163, 8;
	setp.ge.u64 	%p96, %rd505, %rd12;
	@%p96 bra 	$L__BB0_123;
	add.s64 	%rd506, %rd175, 8;
	cvt.u16.u64 	%rs21, %rd736;
	st.global.wb.u16 [%rd506], %rs21;
$L__BB0_123:
	add.s64 	%rd507, %rd163, 10;
	setp.ge.u64 	%p97, %rd507, %rd12;
	@%p97 bra 	$L__BB0_125;
	add.s64 	%rd508, %rd175, 10;
	shr.u64 	%rd509, %rd736, 16;
	cvt.u16.u64 	%rs22, %rd509;
	st.global.wb.u16 [%rd508], %rs22;
$L__BB0_125:
	add.s64 	%rd510, %rd163, 12;
	setp.ge.u64 	%p98, %rd510, %rd12;
	@%p98 bra 	$L__BB0_127;
	add.s64 	%rd511, %rd175, 12;
	shr.u64 	%rd512, %rd736, 32;
	cvt.u16.u64 	%rs23, %rd512;
	st.global.wb.u16 [%rd511], %rs23;
$L__BB0_127:
	add.s64 	%rd513, %rd163, 14;
	setp.ge.u64 	%p99, %rd513, %rd12;
	@%p99 bra 	$L__BB0_129;
	add.s64 	%rd514, %rd175, 14;
	shr.u64 	%rd515, %rd736, 48;
	cvt.u16.u64 	%rs24, %rd515;
	st.global.wb.u16 [%rd514], %rs24;
$L__BB0_129:
	add.s64 	%rd516, %rd730, %rd726;
	setp.ge.u64 	%p100, %rd516, %rd724;
	selp.b64 	%rd517, %rd724, 0, %p100;
	sub.s64 	%rd730, %rd516, %rd517;
	selp.u64 	%rd518, 1, 0, %p100;
	add.s64 	%rd519, %rd729, %rd725;
	add.s64 	%rd729, %rd519, %rd518;
	setp.lt.u64 	%p101, %rd729, %rd4;
	@%p101 bra 	$L__BB0_86;
	bra.uni 	$L__BB0_244;
$L__BB0_13:
	cvt.u32.u64 	%r12, %rd698;
	cvt.u32.u64 	%r13, %rd5;
	div.u32 	%r14, %r13, %r12;
	mul.lo.s32 	%r15, %r14, %r12;
	sub.s32 	%r16, %r13, %r15;
	cvt.u64.u32 	%rd703, %r14;
	cvt.u64.u32 	%rd704, %r16;
$L__BB0_14:
	setp.ge.u64 	%p13, %rd703, %rd4;
	@%p13 bra 	$L__BB0_244;
	mul.lo.s64 	%rd322, %rd10, %rd12;
	add.s64 	%rd31, %rd322, %rd11;
	add.s64 	%rd323, %rd7, -1;
	mul.lo.s64 	%rd324, %rd323, %rd8;
	add.s64 	%rd325, %rd324, %rd9;
	setp.lt.s64 	%p15, %rd8, 0;
	selp.b64 	%rd326, %rd9, %rd325, %p15;
	add.s64 	%rd327, %rd326, %rd12;
	selp.b64 	%rd328, %rd325, %rd9, %p15;
	selp.b64 	%rd32, %rd9, %rd328, %p1;
	selp.b64 	%rd33, %rd9, %rd327, %p1;
	setp.gt.u64 	%p16, %rd698, 8;
	selp.b64 	%rd34, -128, -16, %p16;
$L__BB0_16:
	mul.lo.s64 	%rd329, %rd703, %rd3;
	add.s64 	%rd37, %rd329, %rd2;
	setp.eq.s64 	%p17, %rd3, 4;
	@%p17 bra 	$L__BB0_18;
	bra.uni 	$L__BB0_17;
$L__BB0_18:
	ld.global.ca.s32 %r17, [%rd37];
	cvt.s64.s32 	%rd705, %r17;
	bra.uni 	$L__BB0_19;
$L__BB0_17:
	ld.global.ca.s64 %rd705, [%rd37];
$L__BB0_19:
	shr.s64 	%rd336, %rd705, 63;
	xor.b64  	%rd41, %rd336, %rd705;
	setp.lt.s64 	%p18, %rd705, 0;
	selp.b64 	%rd337, %rd10, %rd7, %p18;
	setp.ge.u64 	%p19, %rd41, %rd337;
	mov.u64 	%rd706, 0;
	mov.u64 	%rd707, %rd706;
	mov.u64 	%rd708, %rd706;
	@%p19 bra 	$L__BB0_23;
	@%p18 bra 	$L__BB0_22;
	mul.lo.s64 	%rd338, %rd41, %rd8;
	add.s64 	%rd706, %rd338, %rd9;
	mov.u64 	%rd707, %rd32;
	mov.u64 	%rd708, %rd33;
	bra.uni 	$L__BB0_23;
$L__BB0_22:
	mul.lo.s64 	%rd339, %rd41, %rd12;
	add.s64 	%rd706, %rd339, %rd11;
	mov.u64 	%rd707, %rd11;
	mov.u64 	%rd708, %rd31;
$L__BB0_23:
	mul.lo.s64 	%rd340, %rd703, %rd12;
	add.s64 	%rd51, %rd340, %rd1;
	and.b64  	%rd341, %rd706, %rd34;
	shl.b64 	%rd342, %rd704, 4;
	add.s64 	%rd53, %rd341, %rd342;
	add.s64 	%rd343, %rd53, 16;
	setp.le.u64 	%p21, %rd343, %rd706;
	add.s64 	%rd344, %rd706, %rd12;
	setp.le.u64 	%p22, %rd344, %rd53;
	or.pred  	%p23, %p22, %p21;
	@%p23 bra 	$L__BB0_35;
	sub.s64 	%rd57, %rd53, %rd706;
	setp.eq.s64 	%p24, %rd708, 0;
	mov.u64 	%rd709, 0;
	mov.u64 	%rd710, %rd709;
	@%p24 bra 	$L__BB0_31;
	setp.gt.u64 	%p25, %rd707, %rd53;
	setp.gt.u64 	%p26, %rd343, %rd708;
	or.pred  	%p27, %p25, %p26;
	@%p27 bra 	$L__BB0_27;
	bra.uni 	$L__BB0_26;
$L__BB0_27:
	setp.ge.u64 	%p28, %rd57, %rd12;
	@%p28 bra 	$L__BB0_29;
	add.s64 	%rd353, %rd57, %rd51;
	ld.global.ca.u64 %rd351, [%rd53];
	st.global.wb.u64 [%rd353], %rd351;
$L__BB0_29:
	add.s64 	%rd60, %rd57, 8;
	setp.ge.u64 	%p29, %rd60, %rd12;
	@%p29 bra 	$L__BB0_35;
	add.s64 	%rd357, %rd60, %rd51;
	add.s64 	%rd356, %rd53, 8;
	ld.global.ca.u64 %rd355, [%rd356];
	st.global.wb.u64 [%rd357], %rd355;
	bra.uni 	$L__BB0_35;
$L__BB0_26:
	ld.global.ca.v2.u64 {%rd709,%rd710}, [%rd53];
$L__BB0_31:
	add.s64 	%rd63, %rd57, %rd51;
	setp.ge.u64 	%p30, %rd57, %rd12;
	@%p30 bra 	$L__BB0_33;
	st.global.wb.u64 [%rd63], %rd709;
$L__BB0_33:
	add.s64 	%rd361, %rd57, 8;
	setp.ge.u64 	%p31, %rd361, %rd12;
	@%p31 bra 	$L__BB0_35;
	add.s64 	%rd362, %rd63, 8;
	st.global.wb.u64 [%rd362], %rd710;
$L__BB0_35:
	add.s64 	%rd364, %rd704, %rd700;
	setp.ge.u64 	%p32, %rd364, %rd698;
	selp.b64 	%rd365, %rd698, 0, %p32;
	sub.s64 	%rd704, %rd364, %rd365;
	selp.u64 	%rd366, 1, 0, %p32;
	add.s64 	%rd367, %rd703, %rd699;
	add.s64 	%rd703, %rd367, %rd366;
	setp.lt.u64 	%p33, %rd703, %rd4;
	@%p33 bra 	$L__BB0_16;
	bra.uni 	$L__BB0_244;
$L__BB0_138:
	cvt.u32.u64 	%r57, %rd737;
	cvt.u32.u64 	%r58, %rd5;
	div.u32 	%r59, %r58, %r57;
	mul.lo.s32 	%r60, %r59, %r57;
	sub.s32 	%r61, %r58, %r60;
	cvt.u64.u32 	%rd742, %r59;
	cvt.u64.u32 	%rd743, %r61;
$L__BB0_139:
	setp.ge.u64 	%p107, %rd742, %rd4;
	@%p107 bra 	$L__BB0_244;
	mul.lo.s64 	%rd536, %rd10, %rd12;
	add.s64 	%rd195, %rd536, %rd11;
	add.s64 	%rd537, %rd7, -1;
	mul.lo.s64 	%rd538, %rd537, %rd8;
	add.s64 	%rd539, %rd538, %rd9;
	setp.lt.s64 	%p109, %rd8, 0;
	selp.b64 	%rd540, %rd9, %rd539, %p109;
	add.s64 	%rd541, %rd540, %rd12;
	selp.b64 	%rd542, %rd539, %rd9, %p109;
	selp.b64 	%rd196, %rd9, %rd542, %p1;
	selp.b64 	%rd197, %rd9, %rd541, %p1;
	setp.gt.u64 	%p110, %rd737, 8;
	selp.b64 	%rd198, -128, -16, %p110;
$L__BB0_141:
	mul.lo.s64 	%rd543, %rd742, %rd3;
	add.s64 	%rd201, %rd543, %rd2;
	setp.eq.s64 	%p111, %rd3, 4;
	@%p111 bra 	$L__BB0_143;
	bra.uni 	$L__BB0_142;
$L__BB0_143:
	ld.global.ca.s32 %r62, [%rd201];
	cvt.s64.s32 	%rd744, %r62;
	bra.uni 	$L__BB0_144;
$L__BB0_142:
	ld.global.ca.s64 %rd744, [%rd201];
$L__BB0_144:
	shr.s64 	%rd550, %rd744, 63;
	xor.b64  	%rd205, %rd550, %rd744;
	setp.lt.s64 	%p112, %rd744, 0;
	selp.b64 	%rd551, %rd10, %rd7, %p112;
	setp.ge.u64 	%p113, %rd205, %rd551;
	mov.u64 	%rd745, 0;
	mov.u64 	%rd746, %rd745;
	mov.u64 	%rd747, %rd745;
	@%p113 bra 	$L__BB0_148;
	@%p112 bra 	$L__BB0_147;
	mul.lo.s64 	%rd552, %rd205, %rd8;
	add.s64 	%rd745, %rd552, %rd9;
	mov.u64 	%rd746, %rd196;
	mov.u64 	%rd747, %rd197;
	bra.uni 	$L__BB0_148;
$L__BB0_147:
	mul.lo.s64 	%rd553, %rd205, %rd12;
	add.s64 	%rd745, %rd553, %rd11;
	mov.u64 	%rd746, %rd11;
	mov.u64 	%rd747, %rd195;
$L__BB0_148:
	mul.lo.s64 	%rd554, %rd742, %rd12;
	add.s64 	%rd215, %rd554, %rd1;
	and.b64  	%rd555, %rd745, %rd198;
	shl.b64 	%rd556, %rd743, 4;
	add.s64 	%rd217, %rd555, %rd556;
	add.s64 	%rd557, %rd217, 16;
	setp.le.u64 	%p115, %rd557, %rd745;
	add.s64 	%rd558, %rd745, %rd12;
	setp.le.u64 	%p116, %rd558, %rd217;
	or.pred  	%p117, %p116, %p115;
	@%p117 bra 	$L__BB0_216;
	sub.s64 	%rd221, %rd217, %rd745;
	setp.eq.s64 	%p118, %rd747, 0;
	mov.u64 	%rd748, 0;
	mov.u64 	%rd749, %rd748;
	@%p118 bra 	$L__BB0_184;
	setp.gt.u64 	%p119, %rd746, %rd217;
	setp.gt.u64 	%p120, %rd557, %rd747;
	or.pred  	%p121, %p119, %p120;
	@%p121 bra 	$L__BB0_152;
	bra.uni 	$L__BB0_151;
$L__BB0_152:
	setp.ge.u64 	%p122, %rd221, %rd12;
	@%p122 bra 	$L__BB0_154;
	add.s64 	%rd566, %rd221, %rd215;
	ld.global.ca.u8 %r63, [%rd217];
	and.b32  	%r64, %r63, 255;
	st.global.wb.u8 [%rd566], %r64;
$L__BB0_154:
	add.s64 	%rd224, %rd221, 1;
	setp.ge.u64 	%p123, %rd224, %rd12;
	@%p123 bra 	$L__BB0_156;
	add.s64 	%rd568, %rd224, %rd215;
	add.s64 	%rd567, %rd217, 1;
	ld.global.ca.u8 %r65, [%rd567];
	and.b32  	%r66, %r65, 255;
	st.global.wb.u8 [%rd568], %r66;
$L__BB0_156:
	add.s64 	%rd225, %rd221, 2;
	setp.ge.u64 	%p124, %rd225, %rd12;
	@%p124 bra 	$L__BB0_158;
	add.s64 	%rd570, %rd225, %rd215;
	add.s64 	%rd569, %rd217, 2;
	ld.global.ca.u8 %r67, [%rd569];
	and.b32  	%r68, %r67, 255;
	st.global.wb.u8 [%rd570], %r68;
$L__BB0_158:
	add.s64 	%rd226, %rd221, 3;
	setp.ge.u64 	%p125, %rd226, %rd12;
	@%p125 bra 	$L__BB0_160;
	add.s64 	%rd572, %rd226, %rd215;
	add.s64 	%rd571, %rd217, 3;
	ld.global.ca.u8 %r69, [%rd571];
	and.b32  	%r70, %r69, 255;
	st.global.wb.u8 [%rd572], %r70;
$L__BB0_160:
	add.s64 	%rd227, %rd221, 4;
	setp.ge.u64 	%p126, %rd227, %rd12;
	@%p126 bra 	$L__BB0_162;
	add.s64 	%rd574, %rd227, %rd215;
	add.s64 	%rd573, %rd217, 4;
	ld.global.ca.u8 %r71, [%rd573];
	and.b32  	%r72, %r71, 255;
	st.global.wb.u8 [%rd574], %r72;
$L__BB0_162:
	add.s64 	%rd228, %rd221, 5;
	setp.ge.u64 	%p127, %rd228, %rd12;
	@%p127 bra 	$L__BB0_164;
	add.s64 	%rd576, %rd228, %rd215;
	add.s64 	%rd575, %rd217, 5;
	ld.global.ca.u8 %r73, [%rd575];
	and.b32  	%r74, %r73, 255;
	st.global.wb.u8 [%rd576], %r74;
$L__BB0_164:
	add.s64 	%rd229, %rd221, 6;
	setp.ge.u64 	%p128, %rd229, %rd12;
	@%p128 bra 	$L__BB0_166;
	add.s64 	%rd578, %rd229, %rd215;
	add.s64 	%rd577, %rd217, 6;
	ld.global.ca.u8 %r75, [%rd577];
	and.b32  	%r76, %r75, 255;
	st.global.wb.u8 [%rd578], %r76;
$L__BB0_166:
	add.s64 	%rd230, %rd221, 7;
	setp.ge.u64 	%p129, %rd230, %rd12;
	@%p129 bra 	$L__BB0_168;
	add.s64 	%rd580, %rd230, %rd215;
	add.s64 	%rd579, %rd217, 7;
	ld.global.ca.u8 %r77, [%rd579];
	and.b32  	%r78, %r77, 255;
	st.global.wb.u8 [%rd580], %r78;
$L__BB0_168:
	add.s64 	%rd231, %rd221, 8;
	setp.ge.u64 	%p130, %rd231, %rd12;
	@%p130 bra 	$L__BB0_170;
	add.s64 	%rd582, %rd231, %rd215;
	add.s64 	%rd581, %rd217, 8;
	ld.global.ca.u8 %r79, [%rd581];
	and.b32  	%r80, %r79, 255;
	st.global.wb.u8 [%rd582], %r80;
$L__BB0_170:
	add.s64 	%rd232, %rd221, 9;
	setp.ge.u64 	%p131, %rd232, %rd12;
	@%p131 bra 	$L__BB0_172;
	add.s64 	%rd584, %rd232, %rd215;
	add.s64 	%rd583, %rd217, 9;
	ld.global.ca.u8 %r81, [%rd583];
	and.b32  	%r82, %r81, 255;
	st.global.wb.u8 [%rd584], %r82;
$L__BB0_172:
	add.s64 	%rd233, %rd221, 10;
	setp.ge.u64 	%p132, %rd233, %rd12;
	@%p132 bra 	$L__BB0_174;
	add.s64 	%rd586, %rd233, %rd215;
	add.s64 	%rd585, %rd217, 10;
	ld.global.ca.u8 %r83, [%rd585];
	and.b32  	%r84, %r83, 255;
	st.global.wb.u8 [%rd586], %r84;
$L__BB0_174:
	add.s64 	%rd234, %rd221, 11;
	setp.ge.u64 	%p133, %rd234, %rd12;
	@%p133 bra 	$L__BB0_176;
	add.s64 	%rd588, %rd234, %rd215;
	add.s64 	%rd587, %rd217, 11;
	ld.global.ca.u8 %r85, [%rd587];
	and.b32  	%r86, %r85, 255;
	st.global.wb.u8 [%rd588], %r86;
$L__BB0_176:
	add.s64 	%rd235, %rd221, 12;
	setp.ge.u64 	%p134, %rd235, %rd12;
	@%p134 bra 	$L__BB0_178;
	add.s64 	%rd590, %rd235, %rd215;
	add.s64 	%rd589, %rd217, 12;
	ld.global.ca.u8 %r87, [%rd589];
	and.b32  	%r88, %r87, 255;
	st.global.wb.u8 [%rd590], %r88;
$L__BB0_178:
	add.s64 	%rd236, %rd221, 13;
	setp.ge.u64 	%p135, %rd236, %rd12;
	@%p135 bra 	$L__BB0_180;
	add.s64 	%rd592, %rd236, %rd215;
	add.s64 	%rd591, %rd217, 13;
	ld.global.ca.u8 %r89, [%rd591];
	and.b32  	%r90, %r89, 255;
	st.global.wb.u8 [%rd592], %r90;
$L__BB0_180:
	add.s64 	%rd237, %rd221, 14;
	setp.ge.u64 	%p136, %rd237, %rd12;
	@%p136 bra 	$L__BB0_182;
	add.s64 	%rd594, %rd237, %rd215;
	add.s64 	%rd593, %rd217, 14;
	ld.global.ca.u8 %r91, [%rd593];
	and.b32  	%r92, %r91, 255;
	st.global.wb.u8 [%rd594], %r92;
$L__BB0_182:
	add.s64 	%rd238, %rd221, 15;
	setp.ge.u64 	%p137, %rd238, %rd12;
	@%p137 bra 	$L__BB0_216;
	add.s64 	%rd596, %rd238, %rd215;
	add.s64 	%rd595, %rd217, 15;
	ld.global.ca.u8 %r93, [%rd595];
	and.b32  	%r94, %r93, 255;
	st.global.wb.u8 [%rd596], %r94;
	bra.uni 	$L__BB0_216;
$L__BB0_151:
	ld.global.ca.v2.u64 {%rd748,%rd749}, [%rd217];
$L__BB0_184:
	add.s64 	%rd241, %rd221, %rd215;
	setp.ge.u64 	%p138, %rd221, %rd12;
	@%p138 bra 	$L__BB0_186;
	cvt.u32.u64 	%r96, %rd748;
	and.b32  	%r95, %r96, 255;
	st.global.wb.u8 [%rd241], %r95;
$L__BB0_186:
	add.s64 	%rd598, %rd221, 1;
	setp.ge.u64 	%p139, %rd598, %rd12;
	@%p139 bra 	$L__BB0_188;
	add.s64 	%rd599, %rd241, 1;
	cvt.u32.u64 	%r98, %rd748;
	bfe.u32 	%r97, %r98, 8, 8;
	st.global.wb.u8 [%rd599], %r97;
$L__BB0_188:
	add.s64 	%rd600, %rd221, 2;
	setp.ge.u64 	%p140, %rd600, %rd12;
	@%p140 bra 	$L__BB0_190;
	add.s64 	%rd601, %rd241, 2;
	cvt.u32.u64 	%r100, %rd748;
	bfe.u32 	%r99, %r100, 16, 8;
	st.global.wb.u8 [%rd601], %r99;
$L__BB0_190:
	add.s64 	%rd602, %rd221, 3;
	setp.ge.u64 	%p141, %rd602, %rd12;
	@%p141 bra 	$L__BB0_192;
	add.s64 	%rd603, %rd241, 3;
	cvt.u32.u64 	%r102, %rd748;
	shr.u32 	%r101, %r102, 24;
	st.global.wb.u8 [%rd603], %r101;
$L__BB0_192:
	add.s64 	%rd604, %rd221, 4;
	setp.ge.u64 	%p142, %rd604, %rd12;
	@%p142 bra 	$L__BB0_194;
	add.s64 	%rd605, %rd241, 4;
	shr.u64 	%rd606, %rd748, 32;
	cvt.u32.u64 	%r104, %rd606;
	and.b32  	%r103, %r104, 255;
	st.global.wb.u8 [%rd605], %r103;
$L__BB0_194:
	add.s64 	%rd607, %rd221, 5;
	setp.ge.u64 	%p143, %rd607, %rd12;
	@%p143 bra 	$L__BB0_196;
	add.s64 	%rd608, %rd241, 5;
	shr.u64 	%rd609, %rd748, 40;
	cvt.u32.u64 	%r106, %rd609;
	and.b32  	%r105, %r106, 255;
	st.global.wb.u8 [%rd608], %r105;
$L__BB0_196:
	add.s64 	%rd610, %rd221, 6;
	setp.ge.u64 	%p144, %rd610, %rd12;
	@%p144 bra 	$L__BB0_198;
	add.s64 	%rd611, %rd241, 6;
	shr.u64 	%rd612, %rd748, 48;
	cvt.u32.u64 	%r108, %rd612;
	and.b32  	%r107, %r108, 255;
	st.global.wb.u8 [%rd611], %r107;
$L__BB0_198:
	add.s64 	%rd613, %rd221, 7;
	setp.ge.u64 	%p145, %rd613, %rd12;
	@%p145 bra 	$L__BB0_200;
	add.s64 	%rd614, %rd241, 7;
	shr.u64 	%rd615, %rd748, 56;
	cvt.u32.u64 	%r109, %rd615;
	st.global.wb.u8 [%rd614], %r109;
$L__BB0_200:
	add.s64 	%rd616, %rd221, 8;
	setp.ge.u64 	%p146, %rd616, %rd12;
	@%p146 bra 	$L__BB0_202;
	add.s64 	%rd617, %rd241, 8;
	cvt.u32.u64 	%r111, %rd749;
	and.b32  	%r110, %r111, 255;
	st.global.wb.u8 [%rd617], %r110;
$L__BB0_202:
	add.s64 	%rd618, %rd221, 9;
	setp.ge.u64 	%p147, %rd618, %rd12;
	@%p147 bra 	$L__BB0_204;
	add.s64 	%rd619, %rd241, 9;
	cvt.u32.u64 	%r113, %rd749;
	bfe.u32 	%r112, %r113, 8, 8;
	st.global.wb.u8 [%rd619], %r112;
$L__BB0_204:
	add.s64 	%rd620, %rd221, 10;
	setp.ge.u64 	%p148, %rd620, %rd12;
	@%p148 bra 	$L__BB0_206;
	add.s64 	%rd621, %rd241, 10;
	cvt.u32.u64 	%r115, %rd749;
	bfe.u32 	%r114, %r115, 16, 8;
	st.global.wb.u8 [%rd621], %r114;
$L__BB0_206:
	add.s64 	%rd622, %rd221, 11;
	setp.ge.u64 	%p149, %rd622, %rd12;
	@%p149 bra 	$L__BB0_208;
	add.s64 	%rd623, %rd241, 11;
	cvt.u32.u64 	%r117, %rd749;
	shr.u32 	%r116, %r117, 24;
	st.global.wb.u8 [%rd623], %r116;
$L__BB0_208:
	add.s64 	%rd624, %rd221, 12;
	setp.ge.u64 	%p150, %rd624, %rd12;
	@%p150 bra 	$L__BB0_210;
	add.s64 	%rd625, %rd241, 12;
	shr.u64 	%rd626, %rd749, 32;
	cvt.u32.u64 	%r119, %rd626;
	and.b32  	%r118, %r119, 255;
	st.global.wb.u8 [%rd625], %r118;
$L__BB0_210:
	add.s64 	%rd627, %rd221, 13;
	setp.ge.u64 	%p151, %rd627, %rd12;
	@%p151 bra 	$L__BB0_212;
	add.s64 	%rd628, %rd241, 13;
	shr.u64 	%rd629, %rd749, 40;
	cvt.u32.u64 	%r121, %rd629;
	and.b32  	%r120, %r121, 255;
	st.global.wb.u8 [%rd628], %r120;
$L__BB0_212:
	add.s64 	%rd630, %rd221, 14;
	setp.ge.u64 	%p152, %rd630, %rd12;
	@%p152 bra 	$L__BB0_214;
	add.s64 	%rd631, %rd241, 14;
	shr.u64 	%rd632, %rd749, 48;
	cvt.u32.u64 	%r123, %rd632;
	and.b32  	%r122, %r123, 255;
	st.global.wb.u8 [%rd631], %r122;
$L__BB0_214:
	add.s64 	%rd633, %rd221, 15;
	setp.ge.u64 	%p153, %rd633, %rd12;
	@%p153 bra 	$L__BB0_216;
	add.s64 	%rd634, %rd241, 15;
	shr.u64 	%rd635, %rd749, 56;
	cvt.u32.u64 	%r124, %rd635;
	st.global.wb.u8 [%rd634], %r124;
$L__BB0_216:
	add.s64 	%rd636, %rd743, %rd739;
	setp.ge.u64 	%p154, %rd636, %rd737;
	selp.b64 	%rd637, %rd737, 0, %p154;
	sub.s64 	%rd743, %rd636, %rd637;
	selp.u64 	%rd638, 1, 0, %p154;
	add.s64 	%rd639, %rd742, %rd738;
	add.s64 	%rd742, %rd639, %rd638;
	setp.lt.u64 	%p155, %rd742, %rd4;
	@%p155 bra 	$L__BB0_141;
	bra.uni 	$L__BB0_244;
$L__BB0_44:
	cvt.u32.u64 	%r23, %rd711;
	cvt.u32.u64 	%r24, %rd5;
	div.u32 	%r25, %r24, %r23;
	mul.lo.s32 	%r26, %r25, %r23;
	sub.s32 	%r27, %r24, %r26;
	cvt.u64.u32 	%rd716, %r25;
	cvt.u64.u32 	%rd717, %r27;
$L__BB0_45:
	setp.ge.u64 	%p39, %rd716, %rd4;
	@%p39 bra 	$L__BB0_244;
	mul.lo.s64 	%rd384, %rd10, %rd12;
	add.s64 	%rd83, %rd384, %rd11;
	add.s64 	%rd385, %rd7, -1;
	mul.lo.s64 	%rd386, %rd385, %rd8;
	add.s64 	%rd387, %rd386, %rd9;
	setp.lt.s64 	%p41, %rd8, 0;
	selp.b64 	%rd388, %rd9, %rd387, %p41;
	add.s64 	%rd389, %rd388, %rd12;
	selp.b64 	%rd390, %rd387, %rd9, %p41;
	selp.b64 	%rd84, %rd9, %rd390, %p1;
	selp.b64 	%rd85, %rd9, %rd389, %p1;
	setp.gt.u64 	%p42, %rd711, 8;
	selp.b64 	%rd86, -128, -16, %p42;
$L__BB0_47:
	mul.lo.s64 	%rd391, %rd716, %rd3;
	add.s64 	%rd89, %rd391, %rd2;
	setp.eq.s64 	%p43, %rd3, 4;
	@%p43 bra 	$L__BB0_49;
	bra.uni 	$L__BB0_48;
$L__BB0_49:
	ld.global.ca.s32 %r28, [%rd89];
	cvt.s64.s32 	%rd718, %r28;
	bra.uni 	$L__BB0_50;
$L__BB0_48:
	ld.global.ca.s64 %rd718, [%rd89];
$L__BB0_50:
	shr.s64 	%rd398, %rd718, 63;
	xor.b64  	%rd93, %rd398, %rd718;
	setp.lt.s64 	%p44, %rd718, 0;
	selp.b64 	%rd399, %rd10, %rd7, %p44;
	setp.ge.u64 	%p45, %rd93, %rd399;
	mov.u64 	%rd719, 0;
	mov.u64 	%rd720, %rd719;
	mov.u64 	%rd721, %rd719;
	@%p45 bra 	$L__BB0_54;
	@%p44 bra 	$L__BB0_53;
	mul.lo.s64 	%rd400, %rd93, %rd8;
	add.s64 	%rd719, %rd400, %rd9;
	mov.u64 	%rd720, %rd84;
	mov.u64 	%rd721, %rd85;
	bra.uni 	$L__BB0_54;
$L__BB0_53:
	mul.lo.s64 	%rd401, %rd93, %rd12;
	add.s64 	%rd719, %rd401, %rd11;
	mov.u64 	%rd720, %rd11;
	mov.u64 	%rd721, %rd83;
$L__BB0_54:
	mul.lo.s64 	%rd402, %rd716, %rd12;
	add.s64 	%rd103, %rd402, %rd1;
	and.b64  	%rd403, %rd719, %rd86;
	shl.b64 	%rd404, %rd717, 4;
	add.s64 	%rd105, %rd403, %rd404;
	add.s64 	%rd405, %rd105, 16;
	setp.le.u64 	%p47, %rd405, %rd719;
	add.s64 	%rd406, %rd719, %rd12;
	setp.le.u64 	%p48, %rd406, %rd105;
	or.pred  	%p49, %p48, %p47;
	@%p49 bra 	$L__BB0_74;
	sub.s64 	%rd109, %rd105, %rd719;
	setp.eq.s64 	%p50, %rd721, 0;
	mov.u64 	%rd722, 0;
	mov.u64 	%rd723, %rd722;
	@%p50 bra 	$L__BB0_66;
	setp.gt.u64 	%p51, %rd720, %rd105;
	setp.gt.u64 	%p52, %rd405, %rd721;
	or.pred  	%p53, %p51, %p52;
	@%p53 bra 	$L__BB0_58;
	bra.uni 	$L__BB0_57;
$L__BB0_58:
	setp.ge.u64 	%p54, %rd109, %rd12;
	@%p54 bra 	$L__BB0_60;
	add.s64 	%rd414, %rd109, %rd103;
	ld.global.ca.u32 %r29, [%rd105];
	st.global.wb.u32 [%rd414], %r29;
$L__BB0_60:
	add.s64 	%rd112, %rd109, 4;
	setp.ge.u64 	%p55, %rd112, %rd12;
	@%p55 bra 	$L__BB0_62;
	add.s64 	%rd416, %rd112, %rd103;
	add.s64 	%rd415, %rd105, 4;
	ld.global.ca.u32 %r31, [%rd415];
	st.global.wb.u32 [%rd416], %r31;
$L__BB0_62:
	add.s64 	%rd113, %rd109, 8;
	setp.ge.u64 	%p56, %rd113, %rd12;
	@%p56 bra 	$L__BB0_64;
	add.s64 	%rd418, %rd113, %rd103;
	add.s64 	%rd417, %rd105, 8;
	ld.global.ca.u32 %r33, [%rd417];
	st.global.wb.u32 [%rd418], %r33;
$L__BB0_64:
	add.s64 	%rd114, %rd109, 12;
	setp.ge.u64 	%p57, %rd114, %rd12;
	@%p57 bra 	$L__BB0_74;
	add.s64 	%rd420, %rd114, %rd103;
	add.s64 	%rd419, %rd105, 12;
	ld.global.ca.u32 %r35, [%rd419];
	st.global.wb.u32 [%rd420], %r35;
	bra.uni 	$L__BB0_74;
$L__BB0_57:
	ld.global.ca.v2.u64 {%rd722,%rd723}, [%rd105];
$L__BB0_66:
	add.s64 	%rd117, %rd109, %rd103;
	setp.ge.u64 	%p58, %rd109, %rd12;
	@%p58 bra 	$L__BB0_68;
	cvt.u32.u64 	%r37, %rd722;
	st.global.wb.u32 [%rd117], %r37;
$L__BB0_68:
	add.s64 	%rd422, %rd109, 4;
	setp.ge.u64 	%p59, %rd422, %rd12;
	@%p59 bra 	$L__BB0_70;
	add.s64 	%rd423, %rd117, 4;
	shr.u64 	%rd424, %rd722, 32;
	cvt.u32.u64 	%r38, %rd424;
	st.global.wb.u32 [%rd423], %r38;
$L__BB0_70:
	add.s64 	%rd425, %rd109, 8;
	setp.ge.u64 	%p60, %rd425, %rd12;
	@%p60 bra 	$L__BB0_72;
	add.s64 	%rd426, %rd117, 8;
	cvt.u32.u64 	%r39, %rd723;
	st.global.wb.u32 [%rd426], %r39;
$L__BB0_72:
	add.s64 	%rd427, %rd109, 12;
	setp.ge.u64 	%p61, %rd427, %rd12;
	@%p61 bra 	$L__BB0_74;
	add.s64 	%rd428, %rd117, 12;
	shr.u64 	%rd429, %rd723, 32;
	cvt.u32.u64 	%r40, %rd429;
	st.global.wb.u32 [%rd428], %r40;
$L__BB0_74:
	add.s64 	%rd430, %rd717, %rd713;
	setp.ge.u64 	%p62, %rd430, %rd711;
	selp.b64 	%rd431, %rd711, 0, %p62;
	sub.s64 	%rd717, %rd430, %rd431;
	selp.u64 	%rd432, 1, 0, %p62;
	add.s64 	%rd433, %rd716, %rd712;
	add.s64 	%rd716, %rd433, %rd432;
	setp.lt.u64 	%p63, %rd716, %rd4;
	@%p63 bra 	$L__BB0_47;
	bra.uni 	$L__BB0_244;
$L__BB0_225:
	cvt.u32.u64 	%r130, %rd750;
	cvt.u32.u64 	%r131, %rd5;
	div.u32 	%r132, %r131, %r130;
	mul.lo.s32 	%r133, %r132, %r130;
	sub.s32 	%r134, %r131, %r133;
	cvt.u64.u32 	%rd755, %r132;
	cvt.u64.u32 	%rd756, %r134;
$L__BB0_226:
	setp.ge.u64 	%p161, %rd755, %rd4;
	@%p161 bra 	$L__BB0_244;
	mul.lo.s64 	%rd656, %rd10, %rd12;
	add.s64 	%rd261, %rd656, %rd11;
	add.s64 	%rd657, %rd7, -1;
	mul.lo.s64 	%rd658, %rd657, %rd8;
	add.s64 	%rd659, %rd658, %rd9;
	setp.lt.s64 	%p163, %rd8, 0;
	selp.b64 	%rd660, %rd9, %rd659, %p163;
	add.s64 	%rd661, %rd660, %rd12;
	selp.b64 	%rd662, %rd659, %rd9, %p163;
	selp.b64 	%rd262, %rd9, %rd662, %p1;
	selp.b64 	%rd263, %rd9, %rd661, %p1;
	setp.gt.u64 	%p164, %rd750, 8;
	selp.b64 	%rd264, -128, -16, %p164;
$L__BB0_228:
	mul.lo.s64 	%rd663, %rd755, %rd3;
	add.s64 	%rd267, %rd663, %rd2;
	setp.eq.s64 	%p165, %rd3, 4;
	@%p165 bra 	$L__BB0_230;
	bra.uni 	$L__BB0_229;
$L__BB0_230:
	ld.global.ca.s32 %r135, [%rd267];
	cvt.s64.s32 	%rd757, %r135;
	bra.uni 	$L__BB0_231;
$L__BB0_229:
	ld.global.ca.s64 %rd757, [%rd267];
$L__BB0_231:
	shr.s64 	%rd670, %rd757, 63;
	xor.b64  	%rd271, %rd670, %rd757;
	setp.lt.s64 	%p166, %rd757, 0;
	selp.b64 	%rd671, %rd10, %rd7, %p166;
	setp.ge.u64 	%p167, %rd271, %rd671;
	mov.u64 	%rd758, 0;
	mov.u64 	%rd759, %rd758;
	mov.u64 	%rd760, %rd758;
	@%p167 bra 	$L__BB0_235;
	@%p166 bra 	$L__BB0_234;
	mul.lo.s64 	%rd672, %rd271, %rd8;
	add.s64 	%rd758, %rd672, %rd9;
	mov.u64 	%rd759, %rd262;
	mov.u64 	%rd760, %rd263;
	bra.uni 	$L__BB0_235;
$L__BB0_234:
	mul.lo.s64 	%rd673, %rd271, %rd12;
	add.s64 	%rd758, %rd673, %rd11;
	mov.u64 	%rd759, %rd11;
	mov.u64 	%rd760, %rd261;
$L__BB0_235:
	mul.lo.s64 	%rd674, %rd755, %rd12;
	add.s64 	%rd281, %rd674, %rd1;
	and.b64  	%rd675, %rd758, %rd264;
	shl.b64 	%rd676, %rd756, 4;
	add.s64 	%rd283, %rd675, %rd676;
	add.s64 	%rd677, %rd283, 16;
	setp.le.u64 	%p169, %rd677, %rd758;
	add.s64 	%rd678, %rd758, %rd12;
	setp.le.u64 	%p170, %rd678, %rd283;
	or.pred  	%p171, %p170, %p169;
	@%p171 bra 	$L__BB0_243;
	sub.s64 	%rd287, %rd283, %rd758;
	setp.eq.s64 	%p172, %rd760, 0;
	mov.u64 	%rd761, 0;
	mov.u64 	%rd762, %rd761;
	@%p172 bra 	$L__BB0_241;
	setp.gt.u64 	%p173, %rd759, %rd283;
	setp.gt.u64 	%p174, %rd677, %rd760;
	or.pred  	%p175, %p173, %p174;
	@%p175 bra 	$L__BB0_239;
	bra.uni 	$L__BB0_238;
$L__BB0_239:
	setp.ge.u64 	%p176, %rd287, %rd12;
	@%p176 bra 	$L__BB0_243;
	add.s64 	%rd688, %rd287, %rd281;
	ld.global.ca.v2.u64 {%rd685,%rd686}, [%rd283];
	st.global.wb.v2.u64 [%rd688], {%rd685,%rd686};
	bra.uni 	$L__BB0_243;
$L__BB0_238:
	ld.global.ca.v2.u64 {%rd761,%rd762}, [%rd283];
$L__BB0_241:
	setp.ge.u64 	%p177, %rd287, %rd12;
	@%p177 bra 	$L__BB0_243;
	add.s64 	%rd691, %rd287, %rd281;
	st.global.wb.v2.u64 [%rd691], {%rd761,%rd762};
$L__BB0_243:
	add.s64 	%rd694, %rd756, %rd752;
	setp.ge.u64 	%p178, %rd694, %rd750;
	selp.b64 	%rd695, %rd750, 0, %p178;
	sub.s64 	%rd756, %rd694, %rd695;
	selp.u64 	%rd696, 1, 0, %p178;
	add.s64 	%rd697, %rd755, %rd751;
	add.s64 	%rd755, %rd697, %rd696;
	setp.lt.u64 	%p179, %rd755, %rd4;
	@%p179 bra 	$L__BB0_228;
$L__BB0_244:
	ret;
}
)ptx"
